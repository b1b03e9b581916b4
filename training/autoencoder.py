"""Where the first release had these names."""

from recipes.autoencoder import *  # noqa: F403
