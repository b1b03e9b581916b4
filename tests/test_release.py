"""Nothing of the released commit breaks. It is taken from the repository's history, and run in one process."""

import importlib.util
import json
import os
import shutil
import sys
import tarfile

import numpy as np
import pytest
import torch
from filelock import FileLock
from PIL import Image
from release_survey import FAMILIES, REQUIRED, broken_names, broken_parameters, printed_config, readings
from support import ROOT, checkpoint, command, in_processes, log_lines, main, tensors, write_photos

from benchmarks.against_release import RELEASE, compare, has_release, unpack_release
from benchmarks.against_release import main as race

pytestmark = pytest.mark.processes

_VIT = "--embed_dim 16 --depth 2 --num_heads 2 --warmup_epochs 0.5"
_MAE = f"--model mae_vit_micro_patch4 {_VIT} --decoder_embed_dim 8 --decoder_num_heads 2 --lr 3e-3"
_CLASSIFIER = f"--model vit_micro_patch4 {_VIT} --lr 1e-2"
RUNS = {  # name: recipe, data, flags. None of the data has a held-out part, so each run makes its own.
    "pretrain": ("pretrain", "photos", f"{_MAE} --norm_pix_loss --accum_iter 2 --batch_size 4 --stage_sizes 8"),
    "finetune": (
        "finetune",
        "photos",
        f"{_CLASSIFIER} --mixup 0.8 --cutmix 1 --model_ema --model_ema_decay 0.9 --clip_grad 1 --train_images 24",
    ),
    "linprobe": ("linprobe", "photos/labels.csv", f"--model vit_micro_patch4 {_VIT} --lr 1"),
    "cifar": ("cifar", "photos", "--config quickstart --widths 8 8 --mixup 0.4 --mixup_mode elem --reprob 0.5"),
    "biggan": ("biggan", "photos", "--config quickstart --G_ch 2 --D_ch 2 --dim_z 8 --ema_start 2 --diffaugment"),
    "16-bit files": ("pretrain", "scans", f"{_MAE} --cross_decoder --pred_share 0.5 --input_size 16 --use_byol_crop"),
    "16-bit array": ("pretrain", "scans.npy", _MAE),
    "shards": ("finetune", "shards", f"{_CLASSIFIER} --aa none --color_jitter 0.4"),
    "cached photographs": ("pretrain", "large", f"{_MAE} --input_size 16 --cache --cache_side 48 --num_workers 0"),
}
STOP = 2  # in the middle of the first of two epochs


def flags_of(name, folder):
    _, data, flags = RUNS[name]
    common = "--epochs 2 --eval_interval 2 --batch_size 8 --val_share 0.2 --seed 3 --precision fp32 --device cpu"
    return [*common.split(), *flags.split(), "--data_path", str(folder / data)]


def write_data(folder):
    photos, generator = folder / "photos", np.random.default_rng(0)
    write_photos(photos, {"red": 12, "green": 10, "blue": 8})
    for index in range(4):  # copies, which a cleverer split would keep together
        shutil.copy(photos / f"red/{index:03}.png", photos / f"red/copy-{index}.png")
    rows = [f"{file.relative_to(photos).as_posix()},{file.parent.name}\n" for file in sorted(photos.glob("*/*"))]
    (photos / "labels.csv").write_text("".join(["path,label\n", *rows]))
    write_photos(folder / "large", {"red": 15, "blue": 15}, size=(140, 180), suffix="jpg")
    (folder / "shards").mkdir()
    for label, name in enumerate(("red", "green", "blue")):
        (folder / "label").write_text(str(label))
        with tarfile.open(folder / f"shards/{label}.tar", "w") as shard:
            for file in sorted(photos.glob(f"{name}/*")):
                shard.add(file, f"{name}-{file.name}")
                shard.add(folder / "label", f"{name}-{file.stem}.cls")
    (folder / "scans").mkdir()
    for index in range(30):  # 12 bits in 16, as scanners write them, and of several sizes
        values = generator.integers(200, 4096, (16 + index % 3 * 4, 20), dtype=np.uint16)
        Image.fromarray(values).save(folder / f"scans/{index:02}.{'png' if index % 2 else 'tif'}")
    np.save(folder / "scans.npy", generator.integers(200, 4096, (30, 16, 16), dtype=np.uint16))


@pytest.fixture(scope="session")
def release(tmp_path_factory):
    """A folder with the release's code/, its survey.json, and its runs in stopped/ and ended/."""
    if not has_release():
        pytest.skip(f"this copy of the project has no history that holds the release, {RELEASE}")
    base = tmp_path_factory.getbasetemp()
    folder = (base.parent if "PYTEST_XDIST_WORKER" in os.environ else base) / "release"  # one for all workers
    with FileLock(f"{folder}.lock"):
        if not (folder / "survey.json").exists():
            shutil.rmtree(folder, ignore_errors=True)
            unpack_release(folder / "code")
            write_data(folder)
            runs = {name: [recipe, flags_of(name, folder), STOP] for name, (recipe, _, _) in RUNS.items()}
            (folder / "runs.json").write_text(json.dumps(runs))
            places = {"PYTHONPATH": str(folder / "code"), "XDG_CACHE_HOME": str(folder / "cache")}
            done = command(ROOT / "tests/release_survey.py", folder / "code", folder, **places)
            assert done.returncode == 0, done.stdout + done.stderr
    return folder


@pytest.fixture(scope="session")
def survey(release):
    return json.loads((release / "survey.json").read_text())


def differences(released, now):
    """What the release had, and has gone or changed. New entries are welcome."""
    return {key: (value, now.get(key, "gone")) for key, value in released.items() if now.get(key, "gone") != value}


def assert_ends_as_under_the_release(folder, expected):
    ours, theirs = tensors(checkpoint(folder)), tensors(checkpoint(expected))
    torch.testing.assert_close({key: ours.get(key) for key in theirs}, theirs, rtol=0, atol=0)
    lines = zip(log_lines(expected), log_lines(folder), strict=True)
    assert [differences(*pair) for pair in lines] == [{}, {}]


def test_every_public_name_imports_from_where_it_was_with_its_parameters(survey):
    assert {"models:load", "training.run:Run.end_epoch", "training.run:Run.scaler"} <= survey["names"].keys()
    [ended] = in_processes(broken_names, survey["names"])  # importing torch_xla patches torch
    assert not ended.value, "\n".join(ended.value)


@pytest.mark.parametrize(
    ("now", "breaks"),
    [
        ({"a": REQUIRED, "b": "1", "c": "2"}, False),
        ({"a": "0", "b": "1"}, False),
        ({"a": REQUIRED}, True),
        ({"a": REQUIRED, "b": "2"}, True),
        ({"a": REQUIRED, "c": "2", "b": "1"}, True),
        ({"a": REQUIRED, "b": "1", "c": REQUIRED}, True),
    ],
)
def test_a_signature_counts_as_broken_only_where_an_old_call_could_notice(now, breaks):
    signatures = [
        {name: ["POSITIONAL_OR_KEYWORD", default] for name, default in each.items()}
        for each in ({"a": REQUIRED, "b": "1"}, now)
    ]
    assert bool(list(broken_parameters(*signatures))) == breaks


def test_every_flag_and_config_key_parses_to_the_same_value_and_has_the_same_default(survey):
    for name, lines in survey["lines"].items():
        tried = {line.split()[0] for line in survey["readings"][name]}
        assert {f"--{flag}" for flag, _ in lines} <= tried, name
    now = readings(survey["lines"])
    changed = {name: differences(read, now[name]) for name, read in survey["readings"].items()}
    assert not any(changed.values()), changed


@pytest.mark.parametrize("recipe", FAMILIES)
def test_shipped_configs_keep_their_values(survey, recipe):
    configs = survey["configs"][recipe]
    assert differences(configs["quickstart"], printed_config(recipe)) == {}
    for name, values in configs.items():
        assert differences(values, printed_config(recipe, "--config", name)) == {}, name


@pytest.mark.parametrize(
    ("name", "repeats_flags"), [*((name, False) for name in RUNS), ("finetune", True), ("16-bit files", True)]
)
def test_a_run_that_the_release_stopped_ends_as_it_would_have_then(release, name, repeats_flags):
    run = shutil.copytree(release / "stopped" / name, "run")
    assert checkpoint(run)["progress"]["epoch_step"] == STOP and log_lines(run)[-1]["partial"]
    flags = flags_of(name, release) if repeats_flags else ["--precision", "fp32", "--device", "cpu"]
    flags += ["--resume", "auto", "--output_dir", run]
    if repeats_flags:  # and is stopped once more, so that a checkpoint of today must carry the release's ways
        main(RUNS[name][0], [*flags, "--max_steps", STOP + 2])
    main(RUNS[name][0], flags)
    assert_ends_as_under_the_release(run, release / "ended" / name)


@pytest.mark.parametrize("run", [*FAMILIES, "16-bit files"])
def test_the_releases_scripts_and_engines_run_unchanged_on_these_packages(release, run, monkeypatch):
    for name in ("engine_pretrain", "engine_finetune", "engine_gan", f"main_{RUNS[run][0]}"):
        spec = importlib.util.spec_from_file_location(name, release / "code" / f"{name}.py")
        script = importlib.util.module_from_spec(spec)
        monkeypatch.setitem(sys.modules, name, script)
        spec.loader.exec_module(script)
    assert script.Run is importlib.import_module("training.run").Run
    flags = flags_of(run, release)
    assert script.main([*flags, "--output_dir", "new", "--max_steps", STOP])["steps"] == STOP
    script.main([*flags, "--output_dir", shutil.copytree(release / "stopped" / run, "run"), "--resume", "auto"])
    assert_ends_as_under_the_release("run", release / "ended" / run)


def test_the_race_pairs_its_rounds():
    figures = compare(release=[1, 10, 2, 4, 3], new=[2, 5, 2, 6, 2.25], steps=2)
    assert figures == {"release_ms": 1500, "new_ms": 1125, "ratio": 1, "quartiles": [0.75, 1.5], "of_totals": 0.8625}


@pytest.mark.skipif(not has_release(), reason=f"this copy of the project has no history that holds {RELEASE}")
def test_every_recipe_can_be_raced_against_the_release():
    rows = race(["--trial"])
    assert rows.keys() >= FAMILIES.keys() and all(row["ratio"] > 0 for row in rows.values())
