"""BigGAN and BigGAN-deep (Brock et al. 2019), with the state-dict keys of BigGAN-PyTorch."""

from .combined import GeneratorDiscriminator, Scores
from .config import BigGANConfig
from .discriminator import Discriminator
from .generator import Generator
from .loading import from_architecture, from_state_dict, is_biggan
from .losses import hinge_d, hinge_g, orthogonal_penalty_
from .sampling import interpolate, standing_statistics, truncated_noise

__all__ = [
    "BigGANConfig",
    "Discriminator",
    "Generator",
    "GeneratorDiscriminator",
    "Scores",
    "from_architecture",
    "from_state_dict",
    "hinge_d",
    "hinge_g",
    "interpolate",
    "is_biggan",
    "orthogonal_penalty_",
    "standing_statistics",
    "truncated_noise",
]
