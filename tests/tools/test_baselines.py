"""`baselines`: its runs, their time, what a checkpoint has seen, and its sentence."""

import json
import re
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from scipy import stats
from support import REGRESSION, TEACHER, checkpoint, main, train
from torchvision.datasets import ImageFolder
from upath import UPath

import engine_finetune
import models
from evaluation.metric import Metric
from models import ModelError
from tools.baselines import experiment as experiments
from tools.baselines.methods import Method, Speed, fastnet_schedule
from tools.baselines.significance import Scores, conclude, lead, sentence
from tools.runs import RunRecord
from training.run import Run
from util.errors import Interrupted, UsageError
from util.outputs import OutputFiles
from util.storage import names_in
from vision_recipes import api

ACC1 = Metric("acc1", True)


@pytest.fixture
def quick(monkeypatch):
    """Options under which each run takes a few steps, and draws nothing."""
    monkeypatch.setattr(Run, "picture", lambda *arguments: None)
    monkeypatch.setattr("training.report.Report.write_curves", lambda *arguments: None)
    Path("tune.yaml").write_text("base: finetune/quickstart\nepochs: 2\nsplit_seed: 5\nval_share: 0.5\n")
    Path("net.yaml").write_text("base: cifar/quickstart\nepochs: 2\nwidths: [8]\n")
    configs = {"finetune_config": "tune.yaml", "scratch_config": "tune.yaml", "fastnet_config": "net.yaml"}
    monkeypatch.setattr("tools.fit.report._draw", lambda draw, file: file.write_bytes(b"a picture"))
    return configs | {"precision": "fp32", "max_minutes": 0, "public": None, "train_images": 6, "rate_factors": 1}


def test_all_models_get_the_same_images_in_a_bucket_and_an_interruption_costs_no_run(
    photos, quick, monkeypatch, capsys
):
    def offline(source):
        raise ModelError(f"the Hub did not give {source}")

    monkeypatch.setattr("models.formats.files.from_hub", offline)
    train("pretrain", photos / "train", "mae", "--max_steps 1")
    fit, seen, folder = engine_finetune.fit, [], UPath(f"memory://{Path.cwd().name}")

    def watched(run, model, loader, optimizer, evaluation, *rest):
        if not run.options.max_steps:
            if len(seen) == 2:
                seen.append(None)
                raise Interrupted("by the test")
            seen.append(
                (run.options.seed, *(tuple(each.images.lasting_names()) for each in (loader, evaluation.loader)))
            )
            if run.options.finetune:
                is_pretrained = torch.equal(model.cls_token, checkpoint("mae")["model"]["cls_token"])
                assert is_pretrained != ("scratch" in run.options.output_dir)
        return fit(run, model, loader, optimizer, evaluation, *rest)

    for recipe in ("finetune", "cifar"):
        monkeypatch.setattr(f"main_{recipe}.fit", watched)
    options = quick | {"checkpoint": "mae", "seeds": [3, 4], "public": "timm/absent", "output_dir": str(folder)}
    with pytest.raises(Interrupted, match="same command continues"):
        api.baselines(photos / "train", **options)
    results, said = api.baselines(photos / "train", **options), capsys.readouterr().out
    assert "10 of 10 runs are left, for about" in said and "8 of 10 runs are left" in said
    assert said.splitlines()[-1] == results["sentence"]
    seeds, labelled, held_out = map(set, zip(*filter(None, seen), strict=True))
    assert (len(seen), seeds, len(labelled), len(set(seen))) == (7, {3, 4}, 2, 3)
    assert held_out == {tuple(Path("mae/held_out.txt").read_text().split())}

    names = [name for name in names_in(folder) if name.startswith("mae")]
    scores = [json.loads((folder / name / "results.json").read_text())["acc1"] for name in names]
    assert [row["role"] for row in results["rows"]] == ["checkpoint", "checkpoint", "scratch", "scratch", "public"]
    best = max(results["rows"], key=lambda row: row["acc1"])
    assert results["use"]["model"] == best["model"] and f"Use {best['model']}" in said
    assert models.load(results["use"]["checkpoint"]).card.class_names == ("blue", "green", "red")
    runs = [json.loads((file / "results.json").read_text()) for file in folder.glob("*seed=3")]
    assert len(runs) == 5 and len({run["scored_on"] for run in runs}) == 1
    assert [results["rows"][0][name] for name in ("acc1", "acc1_std")] == pytest.approx(
        [np.mean(scores), np.std(scores, ddof=1)]
    )
    left_out, too_long = results["notes"]
    assert "raise --max_minutes" in too_long and "timm/absent is left out: the Hub did not give" in left_out
    assert {"baselines.csv", "baselines.png", "baselines.json"} <= set(names_in(folder))
    with pytest.raises(UsageError, match="holds runs on other images"):
        api.baselines(photos / "train", **options, split_seed=1)


def test_no_model_is_scored_on_images_whose_labels_a_checkpoint_has_learnt(photos, quick):
    train("finetune", photos / "val", "leak", f"--val_data {photos}/train --max_steps 1")
    with pytest.raises(UsageError, match="--score_training_images"):
        api.baselines(photos, **quick, checkpoint="leak")


def test_time_on_other_hardware_and_held_out_images_seen_under_any_name_are_reported(photos, quick):
    shutil.copytree(photos / "train", "pool")
    for index in range(4):
        shutil.copy(photos / "val" / "red" / f"{index:03}.png", f"pool/blue/copy{index}.png")
    train("pretrain", "pool", "mae", "--max_steps 1 --val_share 0.4")
    seen, saved = 4 - Path("mae/held_out.txt").read_text().count("copy"), checkpoint("mae")
    saved["record"]["stages"][0]["spent"] = {"8 × a TPU": 5.0}
    torch.save(saved, "copy.pth")
    results = api.baselines(photos, **quick | {"checkpoint": "copy.pth", "seeds": 0, "public": str(TEACHER)})
    notes = " ".join(results["notes"])
    assert 0 < seen < 4 and f"{seen} of the 13 held-out images, without their labels" in notes
    assert "pretrained on 8 × a TPU" in notes and results["rows"][0]["seconds"] > 5
    assert results["rows"][-2]["model"] == f"a probe of {TEACHER}"


def test_every_run_gets_a_dataset_that_python_gives(photos, quick):
    data = {"data": ImageFolder(photos / "train"), "val_data": ImageFolder(photos / "val")}
    results = api.baselines(**data, **quick, checkpoint=TEACHER, seeds=0)
    assert [(row["role"], row["seeds"]) for row in results["rows"]] == [
        *[("checkpoint", 1)] * 2,
        *[("scratch", 1)] * 2,
        ("public", 1),
    ]


def test_controls_and_checkpoints_alike_get_the_rate_that_is_best_on_held_out_training_images(
    photos, quick, monkeypatch
):
    scored, fit = [], engine_finetune.fit

    def watched(run, model, loader, optimizer, evaluation, *rest):
        if run.options.hold_out:
            scored.extend(map(evaluation.loader.images.name, range(len(evaluation.loader.images))))
        return fit(run, model, loader, optimizer, evaluation, *rest) | {"acc1": 1 / run.options.lr}

    for recipe in ("finetune", "cifar"):
        monkeypatch.setattr(f"main_{recipe}.fit", watched)
    api.baselines(photos, **quick | {"checkpoint": TEACHER, "seeds": 0, "rate_factors": [1, 0.5], "output_dir": "out"})
    rates = sorted(checkpoint(folder)["args"]["lr"] for folder in Path("out").glob("*rate=0.5*"))
    assert len(rates) == 3 and rates[0] == rates[1] and rates[2] == 0.06
    assert len(scored) == 6 * 5 and all("/train/" in name for name in scored)


def test_a_cannot_tell_says_how_many_seeds_or_images_would_settle_it():
    ours, theirs = np.array([74.0, 71.0, 77.0]), np.array([70.0, 71.0, 72.0])
    _, clause = conclude([scores("mae", ours), scores("net", theirs)], ACC1)
    needed = int(re.search(r"about (\d+) seeds would settle it", clause)[1])
    margins = [stats.t.ppf(0.975, n - 1) * np.std(ours - theirs, ddof=1) / n**0.5 for n in (needed - 1, needed)]
    assert margins[0] > 3 > margins[1]
    right = [dict.fromkeys(range(3), np.arange(10) < count) for count in (9, 8)]
    _, clause = conclude([scores("mae", [90] * 3, hits=right[0]), scores("net", [80] * 3, hits=right[1])], ACC1)
    assert "about 77 held-out images would settle it" in clause  # 10 × (19.6 / (10 / √2))²


def test_a_copied_checkpoint_knows_the_time_of_every_start_and_of_the_run_that_it_began_from(photos):
    train("pretrain", photos, "first", "--max_steps 1")
    torch.save(checkpoint("first") | {"spent": {"elsewhere": 600.0}}, "first/checkpoint-last.pth")
    results = train("pretrain", photos, "first", "--max_steps 2 --resume auto")
    assert results["spent"] == {"elsewhere": 600, results["hardware"]: pytest.approx(results["seconds"], abs=0.5)}
    train("pretrain", photos, "second", "--max_steps 1 --init first")
    stages = models.load(shutil.copy("second/checkpoint-last.pth", "copy.pth")).record.stages
    assert [stage["spent"] for stage in stages] == [checkpoint(name)["spent"] for name in ("second", "first")]


@pytest.mark.parametrize("true_seconds", [0.25, 1.0, 3.0])
def test_the_control_gets_the_time_of_pretraining_and_fine_tuning_whatever_the_trial_said(true_seconds, monkeypatch):
    """On a stand-in for the runs: the trial finds a second for an epoch, and the control then takes `true_seconds`."""
    taken = {}

    def pretend(recipe, line):
        epochs = int([word for word in line[1:] if word.startswith("--epochs=")][-1].partition("=")[2])
        taken[line[-3]] = epochs * (true_seconds if "control" in line[-3] else 1.0)

    monkeypatch.setattr(experiments, "try_run", pretend)
    monkeypatch.setattr(experiments, "measure", lambda *arguments: Speed(0.01, 0.0, 100, "here"))
    monkeypatch.setattr(experiments, "read_run", lambda at: RunRecord({}, {"spent": {"here": taken[str(at)]}}, []))
    tuned = Method("mae", "checkpoint", "mae", "finetune", ["--epochs=60"])
    control = Method("control", "scratch", "control", "finetune", [], control_for=tuned, extra_seconds=540)
    experiment = experiments.Experiment(UPath("out"), "data", [100], [0, 1], OutputFiles("baselines"))
    experiment.add_methods([tuned, control])
    experiment.run()
    assert [experiments.seconds_of(experiment.result(control, 100, seed)) for seed in (0, 1)] == [600, 600]
    assert len(taken) == (4 if true_seconds == 1 else 5)


def test_an_epochs_time_counts_repeated_images_and_the_topped_up_last_step():
    assert Speed(0.5, 0.0, 32, "here", min_epoch_images=300).epoch_seconds(100) == 10 * 32 * 0.5


def test_fastnet_is_a_real_control_for_a_regression(table):
    flags = ["--config=quickstart", "--widths=16", *fastnet_schedule(48, has_classes=False), "--epochs=20"]
    line = Method("", "scratch", "", "cifar", flags).argv(48, 0)
    assert main("cifar", [*line, "--precision=fp32", *REGRESSION.format(table=table).split()])["r2"] > 0.5


def scores(name, values, **more):
    role = {"mae": "checkpoint", "dino": "public"}.get(name, "scratch")
    return Scores(name, role, 100, dict(enumerate(values)), **more)


@pytest.mark.parametrize("seeds", [2, 3, 5, 12, 40])
def test_a_leads_interval_is_that_of_scipys_paired_test(seeds):
    ours, theirs = np.random.default_rng(seeds).normal(70, 3, (2, seeds))
    gain, margin = lead(scores("mae", ours), scores("net", theirs), ACC1)
    assert (gain - margin, gain + margin) == pytest.approx(
        stats.ttest_rel(ours, theirs).confidence_interval(), abs=1e-9
    )


@pytest.mark.parametrize(
    ("ours", "words"),
    [
        ([80, 82, 84], "Yes, pretraining paid: with 100 labels, mae reaches acc1 82 and net 71, a lead of 11 ± 2.48."),
        ([60, 62, 64], "No, pretraining did not pay: with 100 labels, mae reaches acc1 62 and net 71, a lag of 9 ±"),
        ([70, 80, 75], "Cannot tell: with 100 labels, mae reaches acc1 75 and net 71, a lead of 4 ± 11.4 that chance"),
        ([99], "Cannot tell: with 100 labels, mae reaches acc1 99 and net 71, and one seed shows no spread ("),
        ([], "Cannot tell: with 100 labels, no run of a checkpoint has a result."),
    ],
)
def test_the_sentence_respects_the_spread_and_the_strongest_control(ours, words):
    field = [scores("mae", ours), scores("vit", [40, 41, 42]), scores("net", [70, 71, 72])]
    assert sentence([conclude(field, ACC1)]).startswith(words)


def test_a_yes_names_its_doubts_and_one_lucky_image_is_no_lead():
    field = [scores("mae", [80, 81]), scores("vit", [40, 41], caveat="it had less time"), scores("dino", [90, 90])]
    assert conclude(field, ACC1)[1].endswith("though it had less time and dino reaches 90")
    assert conclude(field, Metric("mae", False))[0] == "no"
    assert sentence([conclude(field, ACC1), ("no", "with more")]).startswith("It depends")
    right = [dict.fromkeys(range(3), np.arange(10) < count) for count in (9, 8)]
    assert conclude([scores("mae", [90] * 3, hits=right[0]), scores("net", [80] * 3, hits=right[1])], ACC1)[0] != "yes"


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--train_images 6 49", "more than the 48"),
        ("--train_images 2", "less than one for each of 3"),
        ("--metric mae", "one of acc1, acc5"),
        ("--pretraining_minutes 1 2", "for each of the 1"),
    ],
)
def test_bad_options_are_refused_before_anything_is_written(flags, message, photos):
    with pytest.raises(UsageError, match=message):
        main("baselines", f"--data_path {photos} --checkpoint {TEACHER} --public none {flags}")
    assert not Path("output_dir").exists()
