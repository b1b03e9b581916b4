"""No run is lost: kills, signals, damage, full disks and a lack of memory."""

import os
import resource
import signal
import threading
import time
from pathlib import Path

import pytest
import torch
from support import (
    TINY,
    Processes,
    arguments,
    assert_same_moments,
    assert_same_run,
    at_step,
    checkpoint,
    in_processes,
    log_lines,
    main,
    train,
)

from main_finetune import FinetuneOptions
from models import MaskedAutoencoder
from models.fastnet import FastNet
from training.run import Run
from util.config import parse_options
from util.errors import RunError, UsageError

RESUMING = "--resume auto --ckpt_steps 2"


def die(*_):
    os.kill(os.getpid(), signal.SIGKILL)


def killed(moment, number, *run):
    """Dies as a step begins, halfway through the bytes of the nth save, or just before the nth rename."""
    calls, save, rename = iter(range(1, 10**6)), torch.save, Path.replace

    def half_a_save(content, file):
        save(content, file)
        if next(calls) == number:
            file.truncate(file.tell() // 2)
            die()

    if moment == "step":
        at_step(number, die)
    elif moment == "save":
        torch.save = half_a_save
    else:
        Path.replace = lambda *paths: die() if next(calls) == number else rename(*paths)
    train(*run)


@pytest.mark.processes
@pytest.mark.parametrize("recipe", TINY)
def test_a_run_killed_again_and_again_ends_bit_identical(recipe, photos):
    train(recipe, photos, "unbroken")
    for moment, number in [("save", 1), ("step", 4), ("save", 2), ("rename", 7), ("step", 10), ("rename", 5)]:
        [ended] = in_processes(killed, moment, number, recipe, photos, "run", RESUMING)
        assert ended.status == -signal.SIGKILL, ended.output
    train(recipe, photos, "run", RESUMING)
    assert_same_run("run", "unbroken")
    assert [line["epoch"] for line in log_lines("run")] == [0, 1] and not list(Path("run").glob(".partial*"))
    assert checkpoint("run", "best")["step"] == checkpoint("unbroken", "best")["step"]


@pytest.mark.parametrize("stop", [4, 6])
def test_max_steps_leaves_the_schedule_and_the_rest_of_the_run_as_they_are(stop, photos):
    train("finetune", photos, "unbroken")
    assert train("finetune", photos, "run", f"--max_steps {stop}")["stopped_by"] == "max_steps"
    assert train("finetune", photos, "run", f"--max_steps {stop} --resume auto")["steps"] == stop
    train("finetune", photos, "run", "--resume auto")
    assert_same_run("run", "unbroken")


def signalled(number, *run):
    os.setsid()
    at_step(3, lambda _: os.killpg(0, number))  # as a terminal and Slurm do: the loader's workers get it too
    train(*run)


@pytest.mark.processes
@pytest.mark.parametrize(("number", "ranks"), [(signal.SIGINT, 1), (signal.SIGTERM, 2)])
def test_a_signal_saves_and_stops_every_rank(number, ranks, photos):
    run = ("pretrain", photos, "run", "--num_workers 1 --resume auto --batch_size 4")
    for ended in in_processes(signalled, number, *run, ranks=ranks):
        assert ended.status == 128 + number and "after step 3, which is saved" in ended.output
        assert "Traceback" not in ended.output
    assert checkpoint("run")["step"] == 3
    in_processes(train, *run, ranks=ranks)
    in_processes(train, "pretrain", photos, "unbroken", "--batch_size 4", ranks=ranks)
    assert_same_run("run", "unbroken")


def test_a_damaged_checkpoint_is_named_and_the_one_before_it_used(photos, capsys):
    train("pretrain", photos, "unbroken")
    train("pretrain", photos, "run", "--max_steps 9")
    last = Path("run/checkpoint-last.pth")
    last.write_bytes(last.read_bytes()[:5000])
    train("pretrain", photos, "run", "--resume auto")
    shown = capsys.readouterr()
    assert f"{last} is damaged" in shown.err and "after step 6" in shown.out
    assert_same_run("run", "unbroken")
    for file in Path("run").glob("checkpoint-*"):
        file.write_bytes(b"")
    with pytest.raises(UsageError, match=r"every checkpoint .* is damaged"):
        train("pretrain", photos, "run", "--resume auto")


def disk_fills(*run):
    at_step(8, lambda run: (run._saver.wait(), resource.setrlimit(resource.RLIMIT_FSIZE, (60_000, 60_000))))
    train(*run)


@pytest.mark.processes
def test_a_full_disk_leaves_the_earlier_checkpoints_whole(photos):
    [ended] = in_processes(disk_fills, "pretrain", photos, "run", "--ckpt_steps 8")
    assert ended.status == 1 and "cannot write a checkpoint" in ended.output and "Traceback" not in ended.output
    assert checkpoint("run")["step"] == 6 and not list(Path("run").glob(".partial*"))


def lingering(*run):
    at_step(1, lambda _: time.sleep(300))
    train(*run)


@pytest.mark.processes
def test_two_runs_cannot_share_a_folder(photos, monkeypatch):
    monkeypatch.setattr("training.folder.LOCK_SECONDS", 0.1)
    first = Processes(lingering, "pretrain", photos, "run")
    try:
        first.wait_for("output: run")
        with pytest.raises(UsageError, match="another run is using run"):
            train("pretrain", photos, "run", "--resume auto")
    finally:
        first.processes[0].kill()


def test_resuming_names_the_options_that_change_the_run_and_no_others(photos, capsys):
    train("pretrain", photos, "run", "--max_steps 2")
    train("pretrain", photos, "run", "--resume auto --max_steps 3 --batch_size 4 --accum_iter 2 --log_interval 1")
    assert "differ" not in capsys.readouterr().err
    train("pretrain", photos, "run", "--resume run --max_steps 4 --weight_decay 0.1 --batch_size 4 --accum_iter 1")
    assert "weight_decay 0.05 -> 0.1; effective batch 8 -> 4" in capsys.readouterr().err
    with pytest.raises(UsageError, match="depth is 2 there, not 3"):
        train("pretrain", photos, "run", "--resume run --depth 3")


def test_resuming_without_a_folder_finds_the_run_with_the_same_options(photos):
    flags = f"{TINY['pretrain']} --data_path {photos} --resume auto"
    first, other = (main("pretrain", f"{flags} --max_steps 1 --seed {seed}")["output_dir"] for seed in (0, 1))
    assert main("pretrain", f"{flags} --max_steps 2")["output_dir"] == first != other


def test_a_bare_resume_takes_the_runs_own_options(photos):
    train("pretrain", photos, "unbroken")
    train("pretrain", photos, "run", "--max_steps 4")
    assert_same_run(
        main("pretrain", "--resume run/checkpoint-last.pth --precision fp32 --device cpu")["output_dir"], "unbroken"
    )


def test_resuming_a_folder_never_falls_back_to_the_quickstarts_data(photos):
    train("pretrain", photos, "run", "--max_steps 4")
    assert main("pretrain", "--resume auto --output_dir run")["n"] == 13


def test_weights_whose_output_is_not_finite_do_not_replace_the_last_good_checkpoint(photos):
    with pytest.raises(RunError, match=r"after step 1, the model's output is not finite.*No checkpoint was saved"):
        train("pretrain", photos, "run", "--lr 1e30 --weight_decay 0 --warmup_epochs 0 --max_steps 1")
    assert not list(Path("run").glob("checkpoint*"))


def test_the_last_n_every_nth_and_the_best_are_kept(photos):
    train(
        "pretrain",
        photos,
        "run",
        "--epochs 7 --batch_size 48 --ckpt_interval 1 --keep_last 2 --keep_every 2 --keep_best 2",
    )
    kept = {file.stem.removeprefix("checkpoint-") for file in Path("run").glob("*.pth")}
    assert kept == {"1", "3", "5", "6", "last", "best", "best-2"}
    assert checkpoint("run", "best-2")["step"] < checkpoint("run", "best")["step"]


def test_the_clock_saves_and_stops(photos, monkeypatch):
    saves, save = [], Run._save
    monkeypatch.setattr(Run, "_save", lambda run: (saves.append(run.step), save(run)))
    train("pretrain", photos, "a", "--ckpt_minutes 1e-9 --max_steps 3")
    assert saves == [1, 2, 3]
    results = train("pretrain", photos, "b", "--max_hours 1e-9")
    assert (results["stopped_by"], checkpoint("b")["step"]) == ("max_hours", 1)


def test_saves_after_short_epochs_keep_to_their_share_but_none_that_matters_is_skipped(photos, monkeypatch):
    saves, save = [], Run._save
    monkeypatch.setattr(Run, "_save", lambda run: (saves.append(run.epoch + 1), save(run)))
    flags = "--batch_size 48 --epochs 12 --ckpt_interval 5 --eval_interval 7 --ckpt_steps 9"
    monkeypatch.setattr("training.saving.SAVING_SHARE", 1e-9)
    train("pretrain", photos, "dear", f"{flags} --max_steps 11")
    assert saves == [1, 5, 7, 9, 10, 11]  # the first, a numbered one, a best, one asked for, a numbered one, the stop
    saves.clear()
    monkeypatch.setattr("training.saving.SAVING_SHARE", 1e9)
    monkeypatch.setattr(Run, "start_step", lambda run: run._saver.wait())
    train("pretrain", photos, "cheap", flags)
    assert saves == list(range(1, 13))


def test_a_bare_resume_keeps_how_the_run_ran_but_not_its_limits(photos, capsys):
    train("finetune", photos, "run", "--max_steps 2 --max_hours 5 --precision fp16 --fsdp --keep_last 1 --nproc 1")
    options = parse_options(FinetuneOptions, ["--resume", "run"], "finetune")
    assert (options.precision, options.fsdp, options.keep_last) == ("fp16", True, 1)
    assert (options.max_steps, options.max_hours, options.device) == (None, None, None)
    options = parse_options(FinetuneOptions, ["--resume", "run", "--xla", "--keep_last", "3"], "finetune")
    assert (options.precision, options.fsdp, options.keep_last) == ("auto", False, 3)
    assert "--precision fp16 is left out" in capsys.readouterr().err
    scored = main("finetune", "--resume run --eval")["output_dir"]
    assert not parse_options(FinetuneOptions, ["--resume", scored], "finetune").eval


@pytest.mark.plots
def test_a_picture_that_cannot_be_drawn_does_not_end_the_run(photos, monkeypatch, capsys):
    monkeypatch.setattr("training.tasks.single.plot_confusion", lambda *_: 1 / 0)
    monkeypatch.setattr("training.report.plot_curves", lambda *_: 1 / 0)
    assert train("linprobe", photos, "run")["steps"] == 12
    assert "confusion.png could not be drawn" in capsys.readouterr().err


def test_training_goes_on_while_a_checkpoint_is_written_from_a_copy(photos, monkeypatch):
    train("pretrain", photos, "three", "--max_steps 3")
    moved_on, written, save, start_step = threading.Event(), [], torch.save, Run.start_step

    def slow_save(content, file):
        assert moved_on.wait(60)
        written.append(content)
        save(content, file)

    monkeypatch.setattr(torch, "save", slow_save)
    monkeypatch.setattr(Run, "start_step", lambda run: (run.step == 4 and moved_on.set(), start_step(run)))
    train("pretrain", photos, "run", "--ckpt_steps 3 --max_steps 5")
    torch.testing.assert_close(written[0]["model"], checkpoint("three")["model"], rtol=0, atol=0)


def test_an_evaluation_that_fails_does_not_cost_the_epoch(photos, monkeypatch):
    monkeypatch.setattr("recipes.autoencoder_evaluation.collect", lambda *_: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        train("pretrain", photos, "run")
    assert checkpoint("run")["step"] == 6


def memory_for(images, kind, monkeypatch):
    forward = kind.forward

    def limited(model, imgs, *rest, **options):
        if len(imgs) > images:
            torch.empty(2**60, dtype=torch.uint8)  # the allocator's own error
        return forward(model, imgs, *rest, **options)

    monkeypatch.setattr(kind, "forward", limited)


def test_a_lack_of_memory_retries_in_smaller_pieces_with_the_same_result(photos, monkeypatch, capsys):
    whole = train("pretrain", photos, "whole", "--max_steps 3 --accum_iter 2")
    memory_for(3, MaskedAutoencoder, monkeypatch)
    pieces = train("pretrain", photos, "pieces", "--max_steps 3 --accum_iter 2")
    assert pieces["val_loss"] == pytest.approx(whole["val_loss"], rel=1e-5)
    assert_same_moments("pieces", "whole")
    assert "out of memory: now 2 images" in capsys.readouterr().err


def test_where_a_retry_would_change_the_run_the_flags_are_named(photos, monkeypatch):
    memory_for(3, FastNet, monkeypatch)
    with pytest.raises(RunError, match=r"batch norm.*--batch_size.*--accum_iter"):
        train("cifar", photos, "run")


def memory_by_step(photos):
    resident = {}
    for step in (1000, 5000):
        at_step(
            step, lambda _, step=step: resident.update({step: int(Path("/proc/self/statm").read_text().split()[1])})
        )
    train("pretrain", photos, "run", "--depth 1 --input_size 8 --batch_size 1 --epochs 105 --eval_interval 10")
    return (resident[5000] - resident[1000]) * resource.getpagesize()


@pytest.mark.processes
@pytest.mark.skipif(not Path("/proc/self/statm").exists(), reason="reads /proc")
def test_memory_stays_flat_over_5000_steps(photos):
    assert in_processes(memory_by_step, photos)[0].value < 4e6  # a kilobyte a step would exceed it


@pytest.mark.processes
def test_wandb_logs_beside_tensorboard(photos):
    pytest.importorskip("wandb")
    [ended] = in_processes(main, "pretrain", arguments("pretrain", photos, "run", "--wandb --max_steps 2"))
    [record] = Path("run/wandb").glob("offline-run-*/*.wandb")
    assert ended.value["steps"] == 2 and b"val_loss" in record.read_bytes() and list(Path("run").glob("events*"))
