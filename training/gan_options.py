"""Where the first release had these names."""

from recipes.gan.options import *  # noqa: F403
