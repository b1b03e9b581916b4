"""One step of contrastive learning, and the evaluation that says whether it has done the features good or harm."""

import math
from typing import Any

import numpy as np
import torch
from torch import Tensor

from data_pipeline.image_set import Splits
from data_pipeline.loading.ready import at_most
from evaluation.inference import Outputs, centre_view, features_from
from evaluation.metric import Metric
from evaluation.probes import effective_rank, labels_of, left_out_hits
from recipes.contrastive import Contrastive, contrastive_loss, jittered_views
from training.plan import Plan
from training.run import Run
from util import misc
from util.errors import UsageError
from util.over_ranks import joined_over_ranks
from util.phase import Phase

Hits = dict[int, bool]  # whether the probe is right, by the image's digest
COLLAPSED = 0.25  # of the starting weights' rank, beyond the 1 that equal features have
_ADVICE = "Keep the weights that it began from, or try a lower --lr, fewer --epochs or --lora_rank"


def contrastive_phase(model: Contrastive, optimizer: torch.optim.Optimizer, plan: Plan[Any]) -> Phase:
    """Each image is told from all others of the step, on whichever rank they are."""
    if not plan.options.eval and (plan.batches.accum_iter > 1 or plan.batches.effective < 2):
        raise UsageError(
            "adapt contrasts all images of a step at once, so it needs two or more, and cannot accumulate batches: "
            "set --batch_size alone. To save memory, give --lora_rank or --activation_checkpointing"
        )

    def loss(views: Tensor) -> Tensor:
        outputs = joined_over_ranks(model(views, output="projections").float().unflatten(0, (2, -1)), dim=1)
        with torch.autocast(outputs.device.type, enabled=False):
            return contrastive_loss(outputs.flatten(0, 1), plan.options.temperature)

    return plan.phase(model, optimizer, loss, prepare=lambda batch: jittered_views(batch, model.card))


class Evaluation:
    """The features' rank and, where there are classes, a probe, each beside that of the starting weights."""

    def __init__(self, model: Contrastive, splits: Splits, run: Run, plan: Plan[Any]) -> None:
        self._model, self._splits, self._run, self._plan = model, splits, run, plan
        self._val, self._labelled = at_most(splits.held_out, plan.options.val_images), []
        if splits.has_classes and splits.held_out.labels is not None:  # a test split's labels decide nothing
            labelled, room = splits.only_labelled(), plan.options.probe_images
            for images in dict.fromkeys((labelled.train, labelled.train if splits.is_test else labelled.held_out)):
                if len(images) and room:
                    self._labelled.append(at_most(images, room))
                    room -= len(self._labelled[-1])
        self._loaders = {each: plan.eval_loader(each, centre_view(model)) for each in (self._val, *self._labelled)}
        if run.resumed is None:
            misc.say("scoring the starting weights")
            rank, hits = self._measure()
            run.entries["start"] = {"rank": rank, "hits": hits}
        elif "start" in run.resumed:
            run.entries |= {name: run.resumed.get(name) for name in ("start", "fault")}
        else:
            raise UsageError(f"{run.resume_from} is no checkpoint of adapt: start from it with --init")
        self.metrics = [Metric("rank", higher_is_better=True)]
        self.metrics[:0] = [Metric("probe_acc1", higher_is_better=True)] if self._labelled else []

    def __call__(self) -> dict[str, Any]:
        start, (rank, hits) = self._run.entries["start"], self._measure()
        metrics: dict[str, Any] = {"rank": rank, "start_rank": start["rank"], "outcome": "unchecked"}
        said = "no probe could check it, since that needs two labelled images of each of two classes"
        if common := sorted(hits.keys() & start["hits"].keys()):
            before, after = (np.array([each[digest] for digest in common]) for each in (start["hits"], hits))
            metrics |= {"probe_acc1": 100 * float(after.mean()), "start_probe_acc1": 100 * float(before.mean())}
            metrics |= {"probe_n": len(common), "outcome": compared(before, after)}
            said = f"the probe went from {metrics['start_probe_acc1']:.1f} to {metrics['probe_acc1']:.1f}"
        if rank - 1 < COLLAPSED * (start["rank"] - 1):
            metrics["outcome"], said = "collapsed", f"the features' rank fell from {start['rank']:.3g} to {rank:.3g}"
        faults = {"collapsed": "has collapsed", "worse": "is worse than the weights that it began from"}
        fault = faults.get(metrics["outcome"])
        self._run.entries["fault"] = fault and f"{fault}: {said}. {_ADVICE}"
        self._run.close_bar()
        misc.say(f"against the starting weights: {metrics['outcome']} ({said})")
        return metrics | {"n": self._count, "left_out": self._left_out}

    def _measure(self) -> tuple[float, Hits]:
        val = self._features_of(self._val)
        self._count, self._left_out = len(val.indices), val.left_out
        return effective_rank(val.values), self._probed()

    def _probed(self) -> Hits:
        found = [(images, self._features_of(images)) for images in self._labelled]
        if not found:
            return {}
        labels = torch.cat([labels_of(images, own.indices) for images, own in found])
        digests = np.concatenate([self._splits.digests_of(images)[own.indices.numpy()] for images, own in found])
        _, firsts = np.unique(digests, return_index=True)  # a copy would give its original's label away
        if (labels[firsts].bincount() > 1).sum() < 2:
            return {}
        hits = left_out_hits(torch.cat([own.values for _, own in found])[firsts], labels[firsts])
        return dict(zip(digests[firsts].tolist(), hits.tolist(), strict=True))

    def _features_of(self, images: Any) -> Outputs:
        return features_from(self._model, self._loaders[images], self._plan.precision)


def compared(before: np.ndarray, after: np.ndarray) -> str:
    """By the images that only one of the two gets right, as in McNemar's test. Harm needs less proof than gain."""
    gained, lost = int((after & ~before).sum()), int((before & ~after).sum())
    error = math.sqrt(gained + lost)
    return "better" if gained - lost > 1.645 * error else "worse" if lost - gained > error else "no clear change"
