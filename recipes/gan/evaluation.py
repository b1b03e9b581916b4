"""One evaluation of a GAN."""

from functools import partial
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from data_pipeline.image_set import ImageSet
from data_pipeline.loading.loaders import EvalLoader
from data_pipeline.loading.ready import at_most
from data_pipeline.views import CentreView
from evaluation.generation import (
    as_pixels,
    generate,
    generate_on_all_ranks,
    noise,
    pixel_distance,
    within_class_deviation,
)
from evaluation.metric import Metric
from evaluation.pictures import sheet
from evaluation.scores import Scorer
from models.biggan import Generator, standing_statistics
from recipes.gan.options import GanPlan
from recipes.gan.records import archive_picture
from training.checkpoints import BEST
from training.placement import seeded
from training.run import Run
from training.state import restore
from util import misc
from util.sync_batch_norm import synchronise_batch_norm

SHEET_CLASSES, SHEET_COLUMNS, VARIETY_IMAGES = 10, 10, 500
COLLAPSE_SHARE = 0.5  # of the greatest variety so far
SCORES = {
    "inception": ["fid", "kid", "inception_score"],
    "dinov2": ["dinov2_distance", "dinov2_kid", "dinov2_precision", "dinov2_recall"],
    "none": [],
}
_DISTANCES = {"fid", "kid", "dinov2_distance", "dinov2_kid", "pixel_distance"}


class Evaluation:
    """Samples from fixed noise, a check of their variety, and scores.

    All of it uses a copy of G and random generators of its own, so training cannot tell whether it ran.
    Scores are against `held_out` images where those are given. Every rank draws and scores a share of the samples.
    """

    def __init__(self, G: Any, real: ImageSet, run: Run, plan: GanPlan, held_out: ImageSet | None = None) -> None:
        self.source, self.real, self.run, self._batch_size = G, real, run, plan.G_batch_size
        self.options = options = plan.options
        self.size = (G.config.resolution, G.config.resolution)
        self.fed_to_D: list[Tensor] | None = [] if options.show_D_inputs else None
        with seeded(0):
            self.G = Generator(G.config).requires_grad_(False).to(run.device)
        synchronise_batch_norm(self.G, across_ranks=options.accumulate_stats)
        self.extractor = {"auto": "inception" if options.eval_steps else "none"}.get(
            options.extractor, options.extractor
        )
        self.scorer = self._load_scorer(held_out)
        names = [*SCORES[self.extractor], "pixel_distance", "variety"]
        if self.scorer is None:
            names.insert(0, "pixel_distance")
        elif self.extractor == "inception" and (options.no_fid or options.which_best == "IS"):
            names.insert(0, "inception_score")
        self.metrics = [Metric(name, higher_is_better=name not in _DISTANCES) for name in names]
        self._varieties: list[float] = []
        self._variety_sample: tuple[Tensor, Tensor] | None = None

    def _load_scorer(self, held_out: ImageSet | None) -> Scorer | None:
        if self.extractor == "none":
            return None
        options = self.options
        try:
            with misc.master_first():  # one download for each host
                scorer = Scorer(
                    self.extractor,
                    self.real if held_out is None else held_out,
                    real_split="train" if held_out is None else "val",
                    device=self.run.device,
                    weights=options.extractor_weights,
                    max_real=options.num_inception_images,
                    size=self.size,
                    on_all_ranks=True,
                )
        except Exception as error:
            if options.eval:
                raise
            misc.warn(f"training goes on without {self.extractor} scores, and pixel_distance picks the best: {error}")
            return None
        return scorer

    def __call__(self) -> dict[str, Any]:
        self.draw()
        # Not a cached_property: on Python 3.11 its one lock would deadlock replicas that are threads.
        real, labels = self._variety_sample = self._variety_sample or self._real_sample()
        fake = generate_on_all_ranks(self.G, self._noise(len(labels)), labels, self._batch_size)
        return misc.on_master(lambda: self._quick_metrics(real, fake, labels)) | self._scores()

    def draw(self) -> None:
        """Refreshes the copy of G, and the pictures."""
        options, names, classes = self.options, self.source.card.class_names, self.G.config.n_classes
        restore(self.G, misc.backend().fetch(self.source.state_dict()), "G")
        if options.accumulate_stats:
            batches, generator = options.num_standing_accumulations, torch.Generator().manual_seed(0)
            ranks = misc.get_world_size()
            rows = slice(misc.get_rank(), None, ranks)
            standing_statistics(self.G, batches, self._batch_size * ranks, generator, options.z_var**0.5, rows)
            misc.backend().run_pending()  # its reductions must not join a graph that only the master runs
        shown = torch.linspace(0, classes - 1, min(classes, SHEET_CLASSES) if classes > 1 else SHEET_CLASSES).long()
        row_names = [names[label][:20] for label in shown] if classes > 1 else []
        labels = shown.repeat_interleave(SHEET_COLUMNS)
        samples = partial(generate, self.G, self._noise(len(labels)), labels, self._batch_size)
        self.run.picture("samples", lambda: self._archived(sheet(samples(), SHEET_COLUMNS, row_names)))
        if self.fed_to_D:
            fake, real = (half[: 4 * SHEET_COLUMNS] for half in misc.backend().fetch(self.fed_to_D[0]).chunk(2))
            picture = partial(sheet, as_pixels(torch.cat([fake, real])), min(len(fake), SHEET_COLUMNS))
            self.run.picture("D_inputs", partial(picture, caption="generated, then real"))

    def _archived(self, picture: Image.Image) -> Image.Image:
        if root := self.options.samples_root:
            archive_picture(picture, root, self.run)
        return picture

    def _noise(self, count: int) -> Tensor:
        return noise(count, self.G.dim_z, self.options.seed) * self.options.z_var**0.5

    def _real_sample(self) -> tuple[Tensor, Tensor]:
        images = self.real
        if images.labels is not None:  # a few classes, so that each has enough images to vary
            few = np.isin(images.labels, np.unique(images.labels)[:: -(-self.G.config.n_classes // SHEET_CLASSES)])
            images = images if few.all() else images.subset(np.flatnonzero(few))
        loader = EvalLoader(
            at_most(images, VARIETY_IMAGES), CentreView(self.size), self.options, batch_size=VARIETY_IMAGES
        )
        (pixels, labels), indices = next(iter(loader))
        pixels, labels, indices = misc.all_gather_cat(tuple(rows[indices >= 0] for rows in (pixels, labels, indices)))
        return pixels[indices.argsort()], labels[indices.argsort()]

    def _quick_metrics(self, real: Tensor, fake: Tensor, labels: Tensor) -> dict[str, float]:
        variety = within_class_deviation(fake, labels) / max(within_class_deviation(real, labels), 1e-6)
        earlier = [line["variety"] for line in self.run.history if "variety" in line] + self._varieties
        # An untrained generator's noise varies more than real images do, and leaving it behind is no collapse.
        if earlier and variety < COLLAPSE_SHARE * min(1.0, max(earlier)):
            misc.warn(
                f"the generator may be collapsing: its samples vary {variety:.2f} times as much as real images, "
                f"down from {max(earlier):.2f}. {BEST} keeps the best weights so far. Try --diffaugment or lower rates"
            )
        self._varieties.append(variety)
        return {"variety": variety, "pixel_distance": pixel_distance(real, fake)}

    def _scores(self) -> dict[str, Any]:
        if self.scorer is None:
            return {}
        count = self.options.num_inception_images
        z, labels = self._noise(count), torch.arange(count) % self.G.config.n_classes

        def samples(rows: np.ndarray) -> ImageSet:
            pixels = generate(self.G, z[rows], labels[rows], self._batch_size)
            return ImageSet.from_tensor(pixels, None, "generated")

        try:
            record = self.scorer.record(count, samples)
        except Exception as error:
            if self.options.eval:
                raise
            misc.warn(f"scoring failed at step {self.run.step}, and training goes on: {error}")
            return {"score_error": str(error)}
        for caution in record["warnings"]:
            misc.warn(caution)
        return record
