"""Where the first release had these names."""

from recipes.classifier import *  # noqa: F403
