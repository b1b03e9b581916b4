"""The `baselines` command: its options, and the methods that it compares."""

import hashlib
import math
import os
from collections import Counter
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from typing import Any

from data_pipeline.image_set import Splits
from data_pipeline.loading.in_memory import SMALL_SIDE, in_memory
from data_pipeline.loading.ready import at_most, native_size
from data_pipeline.options import DataOptions
from data_pipeline.purpose import Purpose
from data_pipeline.splits.held_out import fingerprint
from data_pipeline.splits.overlap import count_seen
from evaluation.metric import Metric
from models import ModelError
from models.formats.remote import as_path
from models.loading import read_weights
from models.record import Record
from models.secrets import without_secrets
from recipes.few_labels.options import PUBLIC
from tools.baselines.experiment import Experiment, duration
from tools.baselines.methods import Method, fastnet_schedule, folder_name
from tools.baselines.report import report
from tools.baselines.significance import Role
from training.data import open_identified, split_for_training
from training.history import read_histories, record_of
from training.identity import digest_of_weights
from training.labels import require_classes
from training.tasks import TASKS
from util.config import parse_options
from util.config_files import find_config
from util.errors import Interrupted, UsageError, did_you_mean
from util.given_data import is_given
from util.launch import DeviceOptions
from util.options import option, specs
from util.outputs import OutputFiles, OutputOptions

_PUBLIC_SIDE = 112  # for small images, on which 224 pixels take four times as long
_NOT_FOR_FIT = ("nproc", "xla", "spmd", "tensor_parallel", "cache", "device_augment")
# A config may not choose the images, so these reach every run even at their defaults.
_CHOOSE_IMAGES = {"dataset", "data_path", "val_data", "val_share", "hold_out", "split_seed", "task"}
_CHOOSE_IMAGES |= {"path_column", "label_column", "label_key", "group_column", "ignore_groups"}


@dataclass(frozen=True)
class BaselinesOptions(OutputOptions, DataOptions, DeviceOptions):
    """Was pretraining worth it? Compare checkpoints with training from scratch. Run it again to continue."""

    example = "baselines --data_path photos --checkpoint mae --train_images 100 1000"
    main_options = "data_path checkpoint train_images public seeds max_minutes output_dir"

    checkpoint: tuple[str, ...] = option((), "pretrained weights, as --finetune takes them", required=True)
    train_images: tuple[int, ...] = option((), "one or more numbers of labelled images; unset: all", low=2)  # type: ignore[assignment]
    seeds: tuple[int, ...] = option((0, 1, 2), "each chooses the labelled images, alike for all models", low=0)
    public: tuple[str, ...] = option(PUBLIC, "public weights to probe beside them, or none")
    task: str = option("single", "the kind of label", registry=TASKS)
    metric: str | None = option(None, "the metric that decides; unset: the task's first, such as acc1")
    pretraining_minutes: tuple[float, ...] = option((), "each checkpoint's, on this hardware; unset: its record", low=0)
    max_minutes: float = option(20.0, "the most that a run from scratch gets in place of pretraining", low=0)
    finetune_config: str = option("finetune/few_labels", "fine-tunes the checkpoints")
    scratch_config: str = option("finetune/few_labels_scratch", "trains their architectures; its epochs are replaced")
    fastnet_config: str | None = option(None, "unset: cifar/quickstart, with epochs and batch to suit the labels")
    public_config: str | None = option(None, "a config of linprobe for the public weights; unset: fit probes them")
    rate_factors: tuple[float, ...] = option(
        (0.33, 1.0, 3.0), "multiples of its learning rate that each model tries", above=0
    )
    fit_minutes: float = option(15.0, "the most that a probe takes, as fit's --minutes", above=0)
    output_dir: str | None = option(None, "a folder or URL; unset: one under output_dir/ for this data")

    def __post_init__(self) -> None:
        super().__post_init__()
        if empty := [name for name in ("checkpoint", "seeds", "rate_factors") if not getattr(self, name)]:
            raise UsageError(f"--{empty[0]} needs a value")
        if len(self.pretraining_minutes) not in (0, len(self.checkpoint)):
            raise UsageError(f"--pretraining_minutes takes a number for each of the {len(self.checkpoint)} checkpoints")

    def shared_flags(self, but: Collection[str] = ()) -> list[str]:
        declared, flags = specs(BaselinesOptions), list[str]()
        for name in (name for name in [*specs(DataOptions), *specs(DeviceOptions), "task"] if name not in but):
            value = getattr(self, name)
            value = (
                (*self.checkpoint, *value) if name == "split_from" else value
            )  # so all are scored on the same images
            if name != "train_images" and (name in _CHOOSE_IMAGES or value != declared[name].default):
                flags += [f"--{name}", *value] if isinstance(value, tuple) else [f"--{name}={value}"]
        return flags

    @property
    def shared_keywords(self) -> dict[str, Any]:
        data = {"data_path": self.data_path, "val_data": self.val_data}
        return {"python_call": self.python_call} | {name: value for name, value in data.items() if is_given(value)}

    def config(self, name: str, family: str) -> list[str]:
        return ["--config", str(find_config(name, family=family)), *self.shared_flags()]


def _open(options: BaselinesOptions) -> tuple[Splits, dict[str, Record]]:
    """The splits that every run will find, and each checkpoint's record."""
    purpose = Purpose(TASKS[options.task].label_kind, options.in_chans, full_precision=None, is_task_named=True)
    splits = open_identified(options, purpose)
    if purpose.labels == "classes":
        require_classes(splits)
    sources = list(dict.fromkeys((*options.checkpoint, *options.split_from)))
    records = {
        each: record_of(found, splits, options) for each, found in zip(sources, read_histories(sources), strict=True)
    }
    return split_for_training(splits, options, Record.merged(list(records.values())), purpose), records


def _metric(options: BaselinesOptions, splits: Splits) -> Metric:
    metrics = {str(metric): metric for metric in TASKS[options.task](splits.class_names).metrics}
    name = options.metric or next(iter(metrics))
    if name not in metrics:
        raise UsageError(f"--metric is one of {', '.join(metrics)}, not {name}.{did_you_mean(name, metrics)}")
    return metrics[name]


def _pretrained(
    source: str, record: Record, minutes: float | None, options: BaselinesOptions, splits: Splits
) -> list[Method]:
    """The checkpoint fine-tuned, its architecture from scratch, and a probe of it."""
    start, spent = [f"--finetune={source}"], _spent(record) if minutes is None else {"": 60 * minutes}
    folder, flags = (
        f"{folder_name(source)}-{digest_of_weights(source, options.cache_path)[:8]}",
        options.config(options.finetune_config, "finetune"),
    )
    tuned = Method(source, "checkpoint", folder, "finetune", [*flags, *start], options.shared_keywords, spent=spent)
    tuned = _with_leakage_notes(tuned, record, splits)
    pretraining, extra_seconds = sum((spent or {}).values()), 60 * options.max_minutes
    name = f"the architecture of {source} from scratch"
    if spent is None:
        tuned.notes.append(
            f"the time behind {source} is unknown, so {name} gets {duration(extra_seconds)} for it (--max_minutes). "
            "Give --pretraining_minutes if you know it"
        )
    elif pretraining > extra_seconds:
        tuned.notes.append(
            f"{source} took {duration(pretraining)}, and {name} gets only {duration(extra_seconds)} for that. "
            "For equal time, raise --max_minutes"
        )
    flags = [*options.config(options.scratch_config, "finetune"), *start, "--random_weights"]
    extra_seconds = min(extra_seconds, pretraining) if spent else extra_seconds
    control = Method(name, "scratch", f"scratch-{folder}", "finetune", flags, options.shared_keywords)
    methods = [tuned, replace(control, control_for=tuned, extra_seconds=extra_seconds)]
    if options.task in TASKS.added:  # fit cannot follow its loss
        return methods
    probe = _by_fit(f"a probe of {source}", "checkpoint", f"probe-{folder}", [source], "none", options, splits)
    return [*methods, replace(probe, spent=spent, caveat=tuned.caveat)]


def _by_fit(
    name: str, role: Role, folder: str, sources: list[str], methods: str, options: BaselinesOptions, splits: Splits
) -> Method:
    flags = [*options.shared_flags(but=_NOT_FOR_FIT), "--checkpoint", *sources, "--public=none"]
    flags += ["--methods", *methods.split(), f"--minutes={options.fit_minutes}", *["--hold_out"] * splits.is_made]
    return Method(name, role, folder, "fit", flags, options.shared_keywords)


def _spent(record: Record) -> dict[str, float] | None:
    """Seconds by hardware, over all the runs behind the weights."""
    if not record.stages or any(stage["spent"] is None for stage in record.stages):
        return None
    return dict(sum((Counter(stage["spent"]) for stage in record.stages), Counter()))


def _with_leakage_notes(tuned: Method, record: Record, splits: Splits) -> Method:
    """Images whose labels it has learnt are not among the held-out ones."""
    caveats, name = [], tuned.name
    if not (len(record.labelled) or len(record.unlabelled)):
        tuned.notes.append(f"{name} does not say what it was trained on, which may include the held-out images")
    if outside := " and ".join(dict.fromkeys(filter(None, (stage["outside"] for stage in record.stages)))):
        tuned.notes.append(f"{name} learnt from {outside}, whose time and images are not counted")
        caveats.append(f"it learnt from {outside}")
    for kind, seen in count_seen(splits, record).items():
        if seen:
            labels = "without" if "without" in kind else "with"
            how = f"{seen:,} of the {len(splits.held_out):,} held-out images, {labels} their labels"
            tuned.notes.append(f"{name} was trained on {how}. For a clean answer, give other images as --val_data")
            caveats.append(f"it was trained on {how}")
    if len(record.labelled):
        tuned.notes.append(f"{name} was trained with labels, which the runs from scratch do not get")
        caveats.append("it had learnt from further labels")
    return replace(tuned, caveat=" and ".join(caveats))


def _methods(
    options: BaselinesOptions, splits: Splits, records: dict[str, Record], counts: list[int], public: list[str]
) -> list[Method]:
    schedules = {count: fastnet_schedule(count, splits.has_classes) for count in counts if not options.fastnet_config}
    flags = [*options.config(options.fastnet_config or "cifar/quickstart", "cifar"), "--model=fastnet"]
    is_small = _is_small(splits)
    flags += [] if is_small or options.fastnet_config else [f"--input_size={SMALL_SIDE}"]
    methods = [Method("fastnet from scratch", "scratch", "fastnet", "cifar", flags, options.shared_keywords, schedules)]
    minutes = options.pretraining_minutes or [None] * len(options.checkpoint)
    for source, given in dict(zip(options.checkpoint, minutes, strict=True)).items():
        methods += _pretrained(source, records[source], given, options, splits)
    config = options.public_config or ("linprobe/few_labels" if options.task in TASKS.added else None)
    for source in public:
        name, folder = f"a probe of {source}", f"{folder_name(source)}-{_digest(without_secrets(source))}"
        if config:
            flags = [*options.config(config, "linprobe"), f"--finetune={source}"]
            flags += [f"--input_size={_PUBLIC_SIDE}"] if source in PUBLIC and is_small else []
            methods.append(Method(name, "public", f"public-{folder}", "linprobe", flags, options.shared_keywords))
        else:
            methods.append(_by_fit(name, "public", f"probe-{folder}", [source], "none", options, splits))
    if options.task not in TASKS.added:
        sources = list(dict.fromkeys((*options.checkpoint, *public)))
        folder = f"fit-{_digest(*(digest_of_weights(source, options.cache_path) for source in sources))}"
        name = "fit on all these weights, with the unlabelled images"
        methods.append(_by_fit(name, "public", folder, sources, "descriptors propagation", options, splits))
    return methods


def _usable_public(options: BaselinesOptions, experiment: Experiment) -> list[str]:
    usable = []
    for source in dict.fromkeys(options.public):
        try:
            read_weights(source)
            usable.append(source)
        except ModelError as error:
            experiment.note(f"a probe of {source} is left out: {error}")
    return usable


def _is_small(splits: Splits) -> bool:
    sample, _ = in_memory(at_most(splits.train, 16), 0)
    return native_size(sample) is not None


def _digest(*values: object) -> str:
    return hashlib.sha256(repr(values).encode()).hexdigest()[:8]


def run(options: BaselinesOptions) -> dict[str, Any]:
    """Returns the contents of baselines.json."""
    if int(os.environ.get("WORLD_SIZE", 1)) > 1:
        raise UsageError("baselines starts its runs itself: leave out torchrun or srun, and give --nproc or --xla")
    splits, records = _open(options)
    counts, metric = sorted(set(options.train_images)) or [len(splits.train)], _metric(options, splits)
    if counts[-1] > len(splits.train):
        raise UsageError(f"--train_images {counts[-1]:,} is more than the {len(splits.train):,} that can be trained on")
    if splits.has_classes and counts[0] < len(splits.class_names):
        raise UsageError(f"--train_images {counts[0]} is less than one for each of {len(splits.class_names)} classes")
    data = _digest(fingerprint(splits), fingerprint(replace(splits, val=splits.train)), options.task)
    folder = as_path(options.output_dir or f"output_dir/baselines-{data}")
    print(f"data: {splits.description}, {len(splits.train):,} training and {len(splits.held_out):,} held-out images")
    outputs = OutputFiles("baselines", options.overwrite, (options.data_path, options.val_data))
    experiment = Experiment(folder, data, counts, list(dict.fromkeys(options.seeds)), outputs)
    methods = _methods(options, splits, records, counts, _usable_public(options, experiment))
    spare = 0 if splits.is_made else math.ceil(2 * options.val_share * len(splits.train))  # groups make a share inexact
    experiment.tune(options.rate_factors, metric, max(2, len(splits.train) - spare))
    held_out = len(splits.held_out)
    del splits
    try:
        experiment.add_methods(methods)
        experiment.run()
    except Interrupted as stop:
        raise Interrupted(f"stopped. The same command continues in {folder}", stop.exit_status) from None
    return report(experiment, metric, held_out)


def main(argv: Sequence[object] | None = None) -> dict[str, Any]:
    return run(parse_options(BaselinesOptions, argv))
