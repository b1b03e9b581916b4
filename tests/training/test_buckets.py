"""Runs that live at a URL: on fsspec's `memory://`, and in a slow, failing bucket of our own."""

import itertools
import json
import os
import shutil
import signal
import sys
import threading
import uuid
from pathlib import Path

import fsspec
import pytest
from slow_bucket import Bucket
from stand_ins.xla_replicas import on_replicas
from support import assert_same_run, at_step, checkpoint, in_processes, log_lines, main, train
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from training.run import Run
from util.errors import Interrupted, RunError, UsageError

KEEPING = "--epochs 7 --batch_size 24 --ckpt_interval 1 --keep_last 2 --keep_every 2 --keep_best 2"


@pytest.fixture(autouse=True)
def no_pauses(monkeypatch):
    monkeypatch.setattr("training.bucket.RETRY_SECONDS", (0, 0, 0))


@pytest.fixture
def url():
    return f"memory://{uuid.uuid4().hex}/run"


@pytest.fixture
def bucket(tmp_path):
    """Its files lie in `stored`."""
    return f"bucket://{tmp_path}/stored"


def downloaded(url, folder="downloaded"):
    fsspec.filesystem("memory").get(f"{url}/", f"{folder}/", recursive=True)
    return Path(folder)


def names(folder):
    return {file.name.partition(".out.")[0] for file in Path(folder).iterdir()}


def local_files():
    return [
        file
        for file in Path(os.environ["XDG_CACHE_HOME"]).glob("vision-recipes/**/*")
        if file.is_file() and file.stat().st_size
    ]


def lose_the_machine():
    for cache in ("XDG_CACHE_HOME", "TORCH_HOME"):
        shutil.rmtree(os.environ[cache], ignore_errors=True)


def test_a_run_in_a_bucket_has_the_files_of_a_local_one_and_leaves_none_behind(photos, url):
    results = train("pretrain", photos / "train", url, KEEPING)
    assert results["output_dir"] == url and not list(Path().iterdir()) and not local_files()
    train("pretrain", photos / "train", "local", KEEPING)
    run = downloaded(url)
    assert names(run) == names("local") and {"held_out.txt", "checkpoint-best-2.pth", "events"} <= names(run)
    assert_same_run(run, "local")
    for name in ("best", "best-2", "5"):
        assert checkpoint(run, name)["step"] == checkpoint("local", name)["step"]
    events = [EventAccumulator(str(folder)).Reload().Scalars("val_loss") for folder in (run, "local")]
    assert [event.value for event in events[0]] == [event.value for event in events[1]] and len(events[0]) == 7
    assert json.loads((run / "results.json").read_text())["val_loss"] == results["val_loss"]


@pytest.mark.parametrize(
    "resume", ["--resume auto --output_dir {}", "--resume {0}/checkpoint-last.pth --output_dir {0}"]
)
def test_a_fresh_machine_resumes_from_the_bucket_alone_and_ends_bit_identical(resume, photos, url):
    train("finetune", photos / "train", "unbroken", "--patience 5")
    train("finetune", photos / "train", url, "--patience 5 --max_steps 8")
    lose_the_machine()
    main("finetune", resume.format(url))
    assert_same_run(downloaded(url), "unbroken")


def test_configs_weights_events_and_evaluations_go_by_url_too(photos, url):
    train("pretrain", photos, url, "--max_steps 1")
    again = main("pretrain", f"--config {url}/config.yaml --output_dir again --log_dir {url}-events")
    assert again["steps"] == 1 and names(downloaded(f"{url}-events", "events")) == {"events"}
    assert train("linprobe", photos, "probe", f"--finetune {url} --max_steps 1")["n"] == 13
    scored = main("pretrain", f"--eval --resume auto --output_dir {url}")
    assert scored["output_dir"] == f"{url}/eval-1" and scored["val_loss"] == again["val_loss"]
    with pytest.raises(UsageError, match="holds another run's checkpoints"):
        train("pretrain", photos, url)


def test_training_goes_on_while_an_upload_hangs_and_outdated_checkpoints_are_not_sent(photos, bucket, monkeypatch):
    trained, sent, finish = threading.Event(), [], Run.finish

    def hang(action, path):
        if action == "put" and path.endswith(".pth"):
            sent.append(path)
            assert trained.wait(60)

    monkeypatch.setattr(Bucket, "before", staticmethod(hang))
    monkeypatch.setattr(Run, "finish", lambda run: (run._saver.wait(), trained.set(), finish(run))[2])
    train("pretrain", photos, bucket, "--ckpt_steps 1")
    assert checkpoint("stored")["step"] == 12 and len(sent) <= 3


@pytest.mark.parametrize("period", [5, 11])
def test_a_bucket_that_often_fails_half_way_ends_with_every_file_whole(period, photos, bucket, monkeypatch):
    calls = itertools.count(1)

    def sometimes(action, path):
        if action in ("put", "copy") and path.endswith((".pth", ".bak")) and next(calls) in (period, 2 * period):
            raise ConnectionError("503")

    monkeypatch.setattr(Bucket, "before", staticmethod(sometimes))
    train("pretrain", photos, bucket, KEEPING)
    train("pretrain", photos, "local", KEEPING)
    assert names("stored") == names("local") and next(calls) > 2 * period
    for file in Path("local").glob("checkpoint-*.pth"):
        name = file.stem.removeprefix("checkpoint-")
        assert checkpoint("stored", name)["step"] == checkpoint("local", name)["step"]


@pytest.mark.parametrize("breaks", [("put", ".pth"), ("copy", "/checkpoint-last.pth")], ids=["upload", "rename"])
def test_a_failed_upload_is_reported_and_loses_nothing(breaks, photos, bucket, monkeypatch, capsys):
    def fail(action, path):
        if action == breaks[0] and path.endswith(breaks[1]):
            raise ConnectionError("the network is down")

    train("pretrain", photos, "unbroken")
    train("pretrain", photos, bucket, "--max_steps 4")
    with monkeypatch.context() as patch, pytest.raises(RunError, match=r"cannot upload .* the network is down"):
        patch.setattr(Bucket, "before", staticmethod(fail))
        train("pretrain", photos, bucket, "--resume auto")
    kept = capsys.readouterr().err.rpartition("add --resume ")[2].strip()
    assert checkpoint(kept)["step"] == 12 and "results.json" not in names("stored")
    lose_the_machine()
    train("pretrain", photos, bucket, "--resume auto")
    assert "after step 4" in capsys.readouterr().out and not list(Path("stored").glob(".partial*"))
    assert_same_run("stored", "unbroken")


@pytest.mark.parametrize("broken", ["list", "get"])
def test_a_bucket_that_cannot_be_read_never_starts_the_run_again(broken, photos, bucket, monkeypatch):
    train("pretrain", photos, bucket, "--max_steps 4")
    monkeypatch.setattr(Bucket, "before", staticmethod(lambda action, _: action == broken and 1 / 0))
    with pytest.raises(ValueError, match="division by zero"):
        train("pretrain", photos, bucket, "--resume auto")
    assert checkpoint("stored")["step"] == 4


def test_a_run_stops_writing_once_a_later_one_has_started_in_its_folder(photos, bucket, monkeypatch):
    start_step = Run.start_step
    monkeypatch.setattr(Run, "start_step", lambda run: (Path("stored/.lock").write_text("later"), start_step(run)))
    with pytest.raises(RunError, match="another run has started"):
        train("pretrain", photos, bucket)
    assert not list(Path("stored").glob("checkpoint*"))


@pytest.mark.parametrize(("protocol", "driver"), [("gs", "gcsfs"), ("s3", "s3fs")])
def test_a_missing_driver_is_named_with_its_install_command(protocol, driver, photos, monkeypatch):
    monkeypatch.setitem(sys.modules, driver, None)  # so that no real client can start
    with pytest.raises(ValueError, match=f"pip install {driver}"):
        train("pretrain", photos, f"{protocol}://bucket/run")
    with pytest.raises(ValueError, match="lacks a slash"):
        train("pretrain", photos, Path(f"{protocol}://bucket/run"))
    assert not list(Path().iterdir())


def on_a_disk_of_its_own(*run):
    disk = Path(f"host-{os.environ['RANK']}")
    disk.mkdir(exist_ok=True)
    os.chdir(disk)
    os.environ.update(XDG_CACHE_HOME=str(Path("cache").resolve()), TORCH_HOME=str(Path("cache").resolve()))
    return train(*run)


@pytest.mark.processes
def test_hosts_that_share_no_disk_are_warned_at_the_start_and_resume_from_a_bucket(photos, bucket):
    [master, _] = in_processes(on_a_disk_of_its_own, "pretrain", photos, "run", ranks=2)
    assert master.output.index("not every host can read run") < master.output.index("epoch 1/2")
    for flags in ("--max_steps 2", "--resume auto"):
        [master, _] = in_processes(on_a_disk_of_its_own, "pretrain", photos, bucket, flags, ranks=2)
        assert master.value and "not every host" not in master.output
    assert_same_run("stored", "host-0/run")


def stopped_then_resumed_on_another_machine(bucket):
    small = "--embed_dim 16 --depth 1 --num_heads 2 --decoder_embed_dim 8 --decoder_depth 1 --decoder_num_heads 2"
    short = "--train_images 64 --val_images 16 --batch_size 8 --epochs 2 --warmup_epochs 0.5 --log_interval 1"
    at_step(3, lambda run: os.kill(os.getpid(), signal.SIGTERM))
    with pytest.raises(Interrupted, match=f"which is saved.*{bucket}"):
        main("pretrain", f"--xla {small} {short} --probe_interval none --output_dir {bucket}")
    lose_the_machine()
    assert {file.name for file in Path().glob("[!.]*")} == {"stored"} and checkpoint("stored")["step"] == 3
    return main("pretrain", f"--xla --resume auto --output_dir {bucket}")


@pytest.mark.xla
@pytest.mark.processes
def test_on_two_xla_replicas_the_sample_is_stopped_and_finished_from_a_bucket(bucket):
    [ended] = in_processes(on_replicas, stopped_then_resumed_on_another_machine, bucket)
    results = ended.value
    assert (results["devices"], results["steps"], results["stopped_by"]) == (2, 8, None)
    assert "built-in sample" in ended.output and [line["epoch"] for line in log_lines("stored")] == [0, 1]


def test_a_folder_that_fsspec_would_take_for_a_pattern_is_refused(photos):
    with pytest.raises(UsageError, match="for a pattern"):
        train("pretrain", photos, "memory://runs/try[1]")
