"""The features that a search starts from: of pretrained networks, or else of one that is pretrained here."""

from dataclasses import replace
from functools import partial

import numpy as np
import torch

from data_pipeline.image_set import ImageSet
from data_pipeline.loading.loaders import EvalLoader, TrainLoader
from data_pipeline.loading.ready import native_size
from data_pipeline.views import CentreView, Size
from evaluation.feature_cache import digest_of
from models import ModelError
from recipes.contrastive import TwoViews, WithJitter, contrastive_head, contrastive_loss, jittered_views
from recipes.few_labels.encoding import Candidate, PoolEncoder, Pretrained, descriptors
from recipes.few_labels.features import Features
from recipes.few_labels.learners import FeatureSpace
from recipes.few_labels.options import PUBLIC
from recipes.few_labels.progress import Progress
from recipes.few_labels.sizes import MAX_SEARCHED, choose_sizes
from recipes.few_labels.student import Trainee, new_student
from recipes.few_labels.symmetry import MIRRORS, MirroredCropView, keeps_labels, mirrored
from recipes.few_labels.timed_training import Schedule, train
from training.placement import seeded
from util.errors import UsageError

BATCH = 64
_PRETRAINING_EPOCHS, _PRETRAINING_STEPS = 20, 1000  # it ends once it has had both
_MIRRORED_LABELS, _FOR_WHITENING = 200, 1000  # the second are unlabelled images


def starting_features(encoder: PoolEncoder, progress: Progress, share: float, least: int = 100) -> Features:
    """Encoding, or else pretraining, gets this `share` of the time. It takes `least` images in any case."""
    pool, options = encoder.pool, encoder.options
    networks = _load(encoder, progress)
    candidates, count = choose_sizes(networks, encoder, progress, share * progress.budget * (1 if networks else 0.3))
    if networks and {"propagation", "student"}.isdisjoint(options.methods):
        count = min(count, _FOR_WHITENING)
    count = max(count, min(len(pool), least))
    rows = np.union1d(np.arange(count), pool.labels.at_most(MAX_SEARCHED).rows)
    candidates += descriptors(pool) if "descriptors" in options.methods or not networks else []
    progress.say(f"features of {len(rows):,} images: {', '.join(map(str, candidates))}")
    features = Features.of(candidates, rows, encoder, progress)
    if networks:
        return features
    progress.note("there are no pretrained weights, so a small network is pretrained on these images")
    features = features.with_weight(1, 0.0)  # the layout of most images says little, until labels show otherwise
    mirrors = safe_mirrors(features.reweighted(), progress) if pool.labels.is_scored.any() else []
    pretrained = _pretrain(
        encoder, features.rows[features.rows < count], mirrors, progress, 1.3 * share * progress.budget
    )
    return features.with_trained(pretrained, 1.0, progress)


def _load(encoder: PoolEncoder, progress: Progress) -> list[Pretrained]:
    """Weights that the user has named must load. The usual public ones need a network."""
    networks, options = [], encoder.options
    for source in dict.fromkeys((*options.checkpoint, *options.public)):
        try:
            networks.append(Pretrained(source, encoder.pool))
        except (ModelError, UsageError) as error:
            if source in options.checkpoint or source not in PUBLIC:
                raise
            progress.note(f"{source} is left out: {error}")
    progress.keep_if_same([network.name for network in networks])
    return networks


def safe_mirrors(features: Features, progress: Progress) -> list[str]:
    pool, found = features.encoder.pool, list[str]()
    weights, originals = [view.weight for view in features.used], features.probed(most=_MIRRORED_LABELS)

    def joint(mirror: str, rows: np.ndarray) -> np.ndarray:
        images = pool.images.subset(features.rows[rows]).converted(partial(mirrored, mirror=mirror))
        return FeatureSpace(features.of_others(images, None)[1], weights, anchors=0).features

    for mirror in MIRRORS:
        if mirror != MIRRORS[2] or (len(found) == 2 and pool.size[0] == pool.size[1]):
            found += [mirror] * keeps_labels(features.probed(partial(joint, mirror), _MIRRORED_LABELS), originals)
    progress.say(f"mirrors that keep the labels: {', '.join(found) or 'none'}")
    return found


def small_copies(images: ImageSet, size: Size, encoder: PoolEncoder) -> ImageSet:
    """In memory, so that training decodes nothing."""
    if native_size(images) and images.is_batched:
        return images
    loader, pixels, count = EvalLoader(images, CentreView(size), encoder.options, batch_size=BATCH), None, 0
    for (batch, _), _ in loader:
        pixels = batch.new_empty(len(loader) * len(batch), *batch.shape[1:]) if pixels is None else pixels
        pixels[count : count + len(batch)], count = batch, count + len(batch)
    assert pixels is not None
    return ImageSet.from_tensor(pixels[: len(images)])


def _pretrain(
    encoder: PoolEncoder, rows: np.ndarray, mirrors: list[str], progress: Progress, seconds: float
) -> Candidate:
    """It depends on no label and no seed, so it is kept for the next round of labels."""
    pool, options = encoder.pool, encoder.options
    network = new_student(pool.size, pool.images.channels, seed=0)
    candidate, size = Candidate.of("a network pretrained on these images", network, pool), network.config.input_size
    # Two views, forward and back, are about eight passes' work, and three epochs are the fewest that are of use.
    most = progress.decide("pretrained images", lambda: int(seconds / (3 * 8 * encoder.seconds_per_image(candidate))))
    rows = rows[: max(BATCH, most)]
    with seeded(0):
        model = Trainee(candidate.member, pool.card, contrastive_head(candidate.widths[-1]))
    images, batch = small_copies(pool.images.subset(rows), size, encoder), min(BATCH, len(rows))
    views = TwoViews.of(MirroredCropView(size, min_area=0.3, mirrors=mirrors))
    loader = TrainLoader(images, views, WithJitter(), options, batch_size=batch)
    how = (
        network.config,
        pool.card.mean,
        pool.card.std,
        mirrors,
        seconds,
        options.ignore_exif,
        options.frame,
        options.bands,
    )
    file = options.cache_path / "pretrained" / f"{digest_of({'': torch.from_numpy(pool.digests[rows])}, how).hex()}.pt"
    epochs = max(_PRETRAINING_EPOCHS, min(100, _PRETRAINING_STEPS // len(loader)))
    schedule = Schedule("pretraining", file, min(seconds, 0.8 * progress.left), epochs, lr=6e-3)

    def loss(batch: tuple[torch.Tensor, torch.Tensor]) -> torch.Tensor:
        return contrastive_loss(model(jittered_views(batch, pool.card)))

    train(model, loss, loader, schedule, progress, options.resolved_precision())
    return replace(candidate, is_trained_here=True)
