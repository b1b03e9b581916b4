"""From the scores of `baselines` to its sentence. A lead counts only beyond what seeds and held-out images explain."""

import math
import statistics
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Literal

import numpy as np

from evaluation.metric import Metric

Role = Literal["checkpoint", "scratch", "public"]
ROLES: tuple[Role, ...] = ("checkpoint", "scratch", "public")
Answer = Literal["yes", "no", "cannot tell"]
_MOST_SEEDS = 50


@dataclass(frozen=True)
class Scores:
    """One model's runs on one number of labels. Those that failed are missing."""

    name: str
    role: Role
    labels: int
    by_seed: dict[int, float]
    seconds: float | None = None  # of a run, with its pretraining
    hits: dict[int, np.ndarray] = field(default_factory=dict)  # by seed: whether each held-out image was right
    caveat: str = ""  # why a lead of this checkpoint, or over this control, proves less than it seems to

    @property
    def mean(self) -> float:
        return statistics.fmean(self.by_seed.values())

    @property
    def deviation(self) -> float | None:
        return statistics.stdev(self.by_seed.values()) if len(self.by_seed) > 1 else None


def lead(ours: Scores, theirs: Scores, metric: Metric) -> tuple[float, float]:
    """By how much `ours` is better, and the half-width of that difference's 95% interval.

    Runs are paired, since a seed chooses the labelled images. One seed gives no interval.
    """
    gain, deviation, seeds, by_images = _paired(ours, theirs, metric)
    return gain, math.hypot(_by_seeds(deviation, seeds), by_images) if seeds > 1 else math.inf


def _paired(ours: Scores, theirs: Scores, metric: Metric) -> tuple[float, float, int, float]:
    """The mean lead, its deviation over the seeds, their number, and the margin that the held-out images leave."""
    seeds, sign = sorted(ours.by_seed.keys() & theirs.by_seed.keys()), 1 if metric.higher_is_better else -1
    if len(seeds) < 2:
        return sign * (ours.mean - theirs.mean), math.inf, len(seeds), 0.0
    leads, by_images = [sign * (ours.by_seed[seed] - theirs.by_seed[seed]) for seed in seeds], 0.0
    hits = [each.hits.get(seed, np.empty(0)) for each in (ours, theirs) for seed in seeds]
    if len(hits[0]) > 1 and all(len(each) == len(hits[0]) for each in hits):  # all seeds share those images' luck
        each_image = 100 * (np.mean(hits[: len(seeds)], axis=0) - np.mean(hits[len(seeds) :], axis=0))
        by_images = 1.96 * each_image.std(ddof=1) / math.sqrt(len(each_image))
    return statistics.fmean(leads), statistics.stdev(leads), len(seeds), by_images


def _by_seeds(deviation: float, seeds: int) -> float:
    from scipy.special import stdtrit  # slow to import

    return float(stdtrit(seeds - 1, 0.975)) * deviation / math.sqrt(seeds)  # by the quantile of Student's t


def what_would_settle(ours: Scores, theirs: Scores, metric: Metric) -> str:
    """If the lead and its spread stayed as they are."""
    gain, deviation, seeds, by_images = _paired(ours, theirs, metric)
    if seeds < 2:
        return "give three --seeds"
    needs_images = by_images > 0.8 * abs(gain)
    room = abs(gain) * math.sqrt(0.5) if needs_images else math.sqrt(gain**2 - by_images**2)
    needed = next((count for count in range(seeds, _MOST_SEEDS + 1) if _by_seeds(deviation, count) < room), None)
    if needed is None or (needs_images and by_images / room > 10):
        return "a difference so small would take more runs than it is worth"
    wanted = [f"{needed} seeds"] * (needed > seeds)
    if needs_images:
        wanted.append(f"{math.ceil(len(next(iter(ours.hits.values()))) * (by_images / room) ** 2):,} held-out images")
    return f"about {' and '.join(wanted)} would settle it"


def conclude(scores: Sequence[Scores], metric: Metric) -> tuple[Answer, str]:
    """For one number of labels: the best checkpoint against every control from scratch, and a clause that says so."""
    sign = 1 if metric.higher_is_better else -1
    ranked = sorted((each for each in scores if each.by_seed), key=lambda each: -sign * each.mean)
    checkpoints, controls, public = ([each for each in ranked if each.role == role] for role in ROLES)
    opening = f"with {scores[0].labels:,} labels"
    if not checkpoints or not controls:
        return "cannot tell", f"{opening}, no run {'from scratch' if checkpoints else 'of a checkpoint'} has a result"
    best, leads = checkpoints[0], [lead(checkpoints[0], control, metric) for control in controls]
    answer: Answer = "cannot tell"
    if all(gain > margin for gain, margin in leads):
        answer = "yes"
    elif any(-gain > margin for gain, margin in leads):
        answer = "no"
    # The control that decides: the one that wins most surely, or else the one that is least surely beaten.
    way = 1 if answer == "no" else -1
    control, (gain, margin) = min(zip(controls, leads, strict=True), key=lambda pair: pair[1][0] + way * pair[1][1])
    clause = f"{opening}, {best.name} reaches {metric} {best.mean:.3g} and {control.name} {control.mean:.3g}"
    if math.isinf(margin):
        clause += ", and one seed shows no spread"
    elif gain == margin == 0:
        clause += ", in every seed"
    else:
        clause += f", a {'lead' if gain > 0 else 'lag'} of {abs(gain):.3g} ± {margin:.3g}"
        clause += " that chance could explain" if abs(gain) <= margin else ""
    if answer == "cannot tell" and (gain or margin):
        clause += f" ({what_would_settle(best, control, metric)})"
    caveats = [best.caveat] if answer == "yes" else []
    if answer == "yes":  # a caveat favours the checkpoint, so it cannot weaken a no
        caveats += [each.caveat if each.by_seed else f"{each.name} failed" for each in scores if each.role == "scratch"]
    if public and sign * public[0].mean > sign * best.mean:
        caveats.append(f"{public[0].name} reaches {public[0].mean:.3g}")
    link = "though" if answer == "yes" else "while"
    return answer, clause + (f", {link} {' and '.join(filter(None, caveats))}" if any(caveats) else "")


def sentence(conclusions: Sequence[tuple[Answer, str]]) -> str:
    openings = {"yes": "Yes, pretraining paid", "no": "No, pretraining did not pay", "cannot tell": "Cannot tell"}
    if len({answer for answer, _ in conclusions}) == 1:
        return f"{openings[conclusions[0][0]]}: {'; '.join(clause for _, clause in conclusions)}."
    return f"It depends on the labels: {'; '.join(f'{clause} ({answer})' for answer, clause in conclusions)}."
