"""Frozen features: a cache for the linear probe, and a closed-form probe that is quick enough for pretraining."""

from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from data_pipeline.image_set import ImageSet
from data_pipeline.options import ReadingOptions
from data_pipeline.stores.store import TensorStore
from evaluation.feature_cache import cached_outputs, digest_of
from evaluation.inference import centre_view, features_of, tokens_of
from models.named_nets import head_name
from models.probe import probe_kind
from util import misc

RIDGE = 0.01  # beside standardised features' unit variance
_LEFT_OUT_RIDGE, _BIAS = 0.3, 100.0  # beside a row's mean square of 1. The bias is all but free


def ridge_accuracy(train: Tensor, train_labels: Tensor, val: Tensor, val_labels: Tensor) -> float:
    """Top-1 percent of a least-squares linear classifier on standardised features."""
    mean, deviation = train.mean(dim=0), train.std(dim=0) + 1e-6
    train, val = (((features - mean) / deviation).double() for features in (train, val))
    # The products with one-hot targets, which are never built: images × classes can be gigabytes.
    shares = train_labels.bincount().double() / len(train)
    sums = train.new_zeros(len(shares), train.shape[1]).index_add_(0, train_labels, train)
    covariance = train.T @ train / len(train) + RIDGE * torch.eye(train.shape[1], dtype=torch.float64)
    weights = torch.linalg.solve(covariance, sums.div_(len(train)).T)
    predicted = torch.cat([torch.addmm(shares, rows, weights).argmax(dim=1) for rows in val.split(256)])
    return 100 * (predicted == val_labels).double().mean().item()


def left_out_hits(features: Tensor, labels: Tensor) -> Tensor:
    """Whether a ridge classifier on all other images gets each one's class right, by the closed form."""
    rows = ((features - features.mean(dim=0)) / (features.std(dim=0) + 1e-6)).double()
    gram = rows @ rows.T / rows.shape[1] + _BIAS
    inverse = torch.linalg.inv(gram + _LEFT_OUT_RIDGE * torch.eye(len(rows), dtype=torch.float64))
    classes = labels.unique(return_inverse=True)[1]
    targets = torch.nn.functional.one_hot(classes).double()
    return (targets - inverse @ targets / inverse.diagonal()[:, None]).argmax(dim=1) == classes


def effective_rank(features: Tensor) -> float:
    """RankMe (Garrido et al. 2023): the exponential of the singular values' entropy. Equal rows give 1."""
    values = torch.linalg.svdvals(features.double())
    return torch.special.entr(values / values.sum().clamp(min=1e-30)).sum().exp().item()


def labels_of(images: ImageSet, indices: Tensor) -> Tensor:
    assert images.labels is not None
    return torch.from_numpy(images.labels[indices.numpy()])


def cached_features(
    model: Any, images: ImageSet, options: ReadingOptions, batch_size: int, precision: str, folder: Path
) -> tuple[ImageSet, list[str]]:
    """What the head takes in the place of images, and what was left out. The ranks compute it together, once."""
    kind, encode = ("tokens", tokens_of) if probe_kind(model.config) == "attentive" else ("features", features_of)
    settings = (model.config.input_size, centre_view(model), model.card.mean, model.card.std, options.ignore_exif)
    encoder = {key: value for key, value in model.state_dict().items() if not key.startswith(f"{head_name(model)}.")}
    encoder = misc.backend().fetch(encoder)
    heads = [getattr(model.config, name, None) for name in ("num_heads", "norm_eps", "global_pool", "model")]
    heads += [name for name in ("joint_pool", "antialias") if getattr(model.config, name, False)]
    heads += [model.config.model_args] if getattr(model.config, "model_args", None) else []
    heads += ["layers"] if probe_kind(model.config) == "layers" else []
    key = digest_of(encoder, (settings, heads, precision))
    outputs = cached_outputs(lambda: encode(model, images, options, batch_size, precision), images, key, folder, kind)
    return images.subset(outputs.indices.numpy()).read_from(TensorStore(outputs.values)), outputs.left_out


def labelled_features(
    model: Any, images: ImageSet, options: Any, batch_size: int, precision: str
) -> tuple[Tensor, Tensor, list[str]]:
    """The features, their labels, and what was left out. With `--cache_features` they are kept."""
    if not options.cache_features:
        outputs = features_of(model, images, options, batch_size, precision)
        return outputs.values, labels_of(images, outputs.indices), outputs.left_out
    kept, left_out = cached_features(model, images, options, batch_size, precision, options.cache_path)
    return kept.pixels, torch.as_tensor(kept.labels), left_out
