"""How far apart two sets of features are. Features are [samples, dimensions], and all arithmetic is float64."""

from dataclasses import dataclass

import torch
from torch import Tensor

BLOCK = 2**24  # elements of the largest temporary matrix: 128 MiB


@dataclass(frozen=True)
class Gaussian:
    mean: Tensor  # [dimensions]
    root: Tensor  # [rank, dimensions]; the covariance is root.T @ root

    @classmethod
    def fit(cls, features: Tensor) -> "Gaussian":
        samples, dimensions = features.shape
        blocks = features.split(max(1, BLOCK // dimensions))
        mean = torch.stack([block.double().sum(0) for block in blocks]).sum(0) / samples
        if samples <= dimensions:  # the centred samples are already a root, and an exact one
            return cls(mean, (features - mean) / (samples - 1) ** 0.5)
        scatter = mean.new_zeros(dimensions, dimensions)
        for block in blocks:
            centred = block - mean
            scatter += centred.T @ centred
        variances, axes = torch.linalg.eigh(scatter / (samples - 1))
        return cls(mean, (axes * variances.clamp(min=0).sqrt()).T)


def frechet_distance(a: Gaussian, b: Gaussian) -> float:
    """|μa - μb|² + tr(Σa + Σb - 2 √(Σa Σb)), the squared 2-Wasserstein distance (Heusel et al., 2017)."""
    # tr √(Σa Σb) is the sum of these singular values. Unlike a matrix square root, they stay real and accurate
    # when a covariance is singular.
    overlap = torch.linalg.svdvals(a.root @ b.root.T).sum()
    distance = (a.mean - b.mean).square().sum() + a.root.square().sum() + b.root.square().sum() - 2 * overlap
    return distance.clamp(min=0).item()


def kernel_distance(
    real: Tensor, fake: Tensor, *, subsets: int = 100, subset_size: int = 1000, seed: int = 0
) -> tuple[float, float]:
    """KID (Bińkowski et al., 2018): mean and standard deviation over subsets. Unbiased, so it can be negative.

    The deviation is zero where one subset holds all of both sets.
    """
    from torch_fidelity.metric_kid import KEY_METRIC_KID_MEAN, KEY_METRIC_KID_STD, kid_features_to_metric

    subset_size = min(subset_size, len(real), len(fake))
    if subset_size == len(real) == len(fake):
        subsets = 1
    result = kid_features_to_metric(
        fake.double(), real.double(), kid_subsets=subsets, kid_subset_size=subset_size, rng_seed=seed, verbose=False
    )
    return result[KEY_METRIC_KID_MEAN], result[KEY_METRIC_KID_STD]


def inception_score(logits: Tensor, *, splits: int = 10, seed: int = 0) -> tuple[float, float]:
    """Mean and standard deviation over splits (Salimans et al., 2016), shuffled in case samples come by class."""
    from torch_fidelity.metric_isc import KEY_METRIC_ISC_MEAN, KEY_METRIC_ISC_STD, isc_features_to_metric

    splits = min(splits, len(logits) // 2)  # a split of one image scores 1, whatever the image
    result = isc_features_to_metric(logits, splits=splits, shuffle=True, rng_seed=seed)
    return result[KEY_METRIC_ISC_MEAN], result[KEY_METRIC_ISC_STD]


def precision_and_recall(real: Tensor, fake: Tensor, *, neighbours: int = 3) -> tuple[float, float]:
    """The share of fake samples near a real one, and of real samples near a fake one (Kynkäänniemi et al., 2019)."""
    real, fake = real.double(), fake.double()
    return _share_inside(fake, real, neighbours), _share_inside(real, fake, neighbours)


def _share_inside(points: Tensor, centres: Tensor, neighbours: int) -> float:
    """The share of points in some centre's ball, which reaches to that centre's k-th nearest neighbour."""
    rows = max(1, BLOCK // len(centres))
    nearest = min(neighbours + 1, len(centres))  # a centre is its own nearest
    radii = torch.cat([torch.cdist(block, centres).kthvalue(nearest).values for block in centres.split(rows)])
    inside = torch.cat([(torch.cdist(block, centres) <= radii).any(1) for block in points.split(rows)])
    return inside.double().mean().item()
