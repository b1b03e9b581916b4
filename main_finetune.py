"""Fine-tunes a pretrained model as a classifier. Without `--finetune`, the same recipe trains from scratch."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from data_pipeline.augmentation.mixing import Mixer
from data_pipeline.loading.ready import repeated
from data_pipeline.views import ResizedCropView
from engine_finetune import Evaluation, fit
from evaluation.inference import centre_view
from recipes.classifier import TrainedClassifierOptions, build_classifier
from training.architecture import starting_weights
from training.data import open_data
from training.lora import LoraOptions, lora_rank, with_adapters
from training.optimizers import OPTIMIZERS, build_optimizer, layer_decay_groups
from training.placement import place
from training.plan import make_plan
from training.run import Run
from util.cli import exit_with
from util.config import parse_options
from util.launch import launch
from util.options import option, redefault


@dataclass(frozen=True)
class FinetuneOptions(LoraOptions, TrainedClassifierOptions):
    """Fine-tune a classifier."""

    example = "finetune --config few_labels --data_path photos --finetune mae"
    main_options = "data_path finetune task input_size output_dir epochs batch_size resume xla"

    epochs: int = redefault(TrainedClassifierOptions, "epochs", 50)
    warmup_epochs: float = redefault(TrainedClassifierOptions, "warmup_epochs", 5)
    min_lr: float = redefault(TrainedClassifierOptions, "min_lr", 1e-6)
    drop_path: float = redefault(TrainedClassifierOptions, "drop_path", 0.1)
    layer_decay: float = option(0.75, "each layer's rate, as a share of the next one's", above=0, high=1)
    min_crop: float = option(0.08, "the least share of an image's area in a crop", above=0, high=1)
    flip: bool = option(True, "mirror half of the images")
    optimizer: str = option("adamw", "one of ours, or a plugin's", registry=OPTIMIZERS)
    min_epoch_images: int = option(
        1, "an epoch passes over fewer images several times, to reach this", low=1, high=10**5
    )
    min_augmented_images: int = option(1, "fewer training images are neither cropped nor mixed", low=1)

    def augmentation_for(self, images: int) -> "FinetuneOptions":
        if images >= self.min_augmented_images:
            return self
        return replace(self, min_crop=1.0, mixup=0.0, cutmix=0.0, cutmix_minmax=())


def finetune(options: FinetuneOptions) -> dict[str, Any]:
    with Run(options, "finetune") as run:
        weights = starting_weights(run, options, options.finetune)
        splits = open_data(run, weights, labelled=True)
        train = repeated(splits.train, options.min_epoch_images)
        plan = make_plan(options, len(train))
        rank = lora_rank(run, is_pretrained=bool(weights) and not options.random_weights)
        model = build_classifier(options, splits, weights, resuming=bool(run.resumed))
        model = place(with_adapters(model, rank, options.seed), options)
        del weights
        ema = options.average_of(model, rank)
        groups = layer_decay_groups(model, options.weight_decay, options.layer_decay)
        optimizer = build_optimizer(options.optimizer, model, groups, plan.lr)

        size = model.config.input_size
        augmenting = options.augmentation_for(len(splits.train))
        view = options.with_colour(ResizedCropView(size, augmenting.min_crop, flip=options.flip), model.card.mean)
        loader = plan.loader(train, view, Mixer(augmenting, size))
        evaluation = Evaluation(model, splits.held_out, centre_view(model), run, plan, ema)
        run.track(evaluation.metrics, model=model, model_ema=ema and ema.average, optimizer=optimizer)
        run.announce(splits, model, plan.batches, f"{plan.lr:.3g}")
        return fit(run, model, loader, optimizer, evaluation, plan, ema)


def main(argv: Sequence[object] | None = None) -> dict[str, Any]:
    """Returns the contents of results.json."""
    return launch(finetune, parse_options(FinetuneOptions, argv, "finetune"))


if __name__ == "__main__":
    exit_with(main)
