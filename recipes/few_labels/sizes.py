"""How large each network sees the images, and how many it sees, in the time that there is."""

import math
from collections.abc import Sequence

import numpy as np
import torch

from recipes.few_labels.encoding import PIECE, Candidate, PoolEncoder, Pretrained
from recipes.few_labels.learners import FeatureSpace, Probe
from recipes.few_labels.progress import Progress
from recipes.few_labels.validation import Validation, cross_validate, is_better
from recipes.few_labels.whitening import fit_whitening

MAX_SEARCHED = 10_000  # images with labels, and as many others, on which everything is chosen
_ENOUGH_IMAGES = 3000  # beyond these, larger images are worth more than more of them
_TRIAL_IMAGES = 200  # with labels, and as many others
_SMALL_SIDE, _LEVELS = 64, 4


def choose_sizes(
    networks: Sequence[Pretrained], encoder: PoolEncoder, progress: Progress, seconds: float
) -> tuple[list[Candidate], int]:
    """Each network at its size, and how many of the pool's first images they encode in `seconds`.

    Small images start at the smallest size, and others at the largest that there is time for. One more size is tried.
    """
    pool = encoder.pool
    timed = progress.decide("speeds", lambda: [encoder.seconds_per_image(each.at(0)) for each in networks])
    decoding = progress.decide("decoding", encoder.seconds_to_decode) + 3e-4  # with the descriptors
    always = min(len(pool.labels), MAX_SEARCHED) + len(pool.splits.val or ())

    def seconds_each(levels: Sequence[int]) -> float:
        areas = [
            math.prod(each.size_at(n)) / math.prod(each.sizes[0]) for each, n in zip(networks, levels, strict=True)
        ]
        return decoding + np.dot(timed, areas)

    def affordable(levels: Sequence[int], cached: int = 0) -> int:
        count = max(0, int(seconds / seconds_each(levels)) - always) + cached
        count -= count % PIECE if PIECE < count < len(pool) else 0  # whole pieces are found in the cache again
        return min(count, len(pool), MAX_SEARCHED)

    is_small, enough = max(pool.size) <= _SMALL_SIDE, min(len(pool), _ENOUGH_IMAGES)
    start = 0 if is_small else max(n for n in range(_LEVELS) if not n or affordable([n] * len(networks)) >= enough)
    levels = [min(start, len(each.sizes) - 1) for each in networks]
    usual_ones = [each.at(level) for each, level in zip(networks, levels, strict=True)]
    least = affordable(
        levels, progress.decide("cached", lambda: encoder.cached(usual_ones, pool.digests) * bool(networks))
    )
    for number, network in enumerate(networks if pool.labels.is_scored.any() else ()):
        others = range(1, min(_LEVELS - 1, len(network.sizes))) if is_small else range(levels[number])
        trials = [[*levels[:number], level, *levels[number + 1 :]] for level in others]
        if trial := next((each for each in reversed(trials) if affordable(each) >= max(least, 1)), None):
            usual, other = (network.at(each[number]) for each in (levels, trial))
            progress.say(f"comparing {usual} with {other}")
            if progress.decide(f"size {number}", lambda: is_better(*_probed([other, usual], encoder))):  # noqa: B023
                levels = trial
    if (needed := seconds_each(levels) * always) > progress.left:
        progress.note(f"the labelled images alone take about {needed / 60:.1f} minutes, which is past --minutes")
    return [each.at(level) for each, level in zip(networks, levels, strict=True)], max(least, affordable(levels))


def _probed(candidates: Sequence[Candidate], encoder: PoolEncoder) -> tuple[Validation, Validation]:
    pool = encoder.pool
    labels = pool.labels.at_most(_TRIAL_IMAGES)
    rows = np.union1d(labels.rows, np.arange(min(len(pool), _TRIAL_IMAGES)))
    readable, features = encoder.encode(candidates, pool.images.subset(rows))
    whitened = [fit_whitening(each, 128)(torch.from_numpy(each)).numpy() for each in features]
    first, second = (
        cross_validate(FeatureSpace([each], [1], 0), labels.among(rows[readable]), Probe()) for each in whitened
    )
    return first, second
