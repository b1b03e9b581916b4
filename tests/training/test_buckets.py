"""Runs that live at a URL: on an S3 server, and on a store of our own whose writes can fail half-way."""

import itertools
import json
import os
import shutil
import signal
import sys
import threading
import time
from contextlib import ExitStack
from pathlib import Path

import pytest
from s3_server import downloaded
from slow_bucket import Bucket
from stand_ins.xla_replicas import on_replicas
from support import Processes, assert_same_run, at_step, checkpoint, in_processes, log_lines, main, train
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from training import bucket as uploading
from training.run import Run
from util.errors import Interrupted, RunError, UsageError

KEEPING = "--epochs 7 --batch_size 24 --ckpt_interval 1 --keep_last 2 --keep_every 2 --keep_best 2"


@pytest.fixture(autouse=True)
def no_pauses(monkeypatch):
    monkeypatch.setattr("training.bucket.RETRY_SECONDS", (0, 0, 0))


@pytest.fixture
def url(s3):
    return s3.url


@pytest.fixture
def bucket(tmp_path):
    """Its files lie in `stored`."""
    return f"bucket://{tmp_path}/stored"


def names(folder):
    return {file.name.partition(".out.")[0] for file in Path(folder).iterdir()}


def local_files():
    return [
        file
        for file in Path(os.environ["XDG_CACHE_HOME"]).glob("vision-recipes/uploads/**/*")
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
    assert names(run) == names("local") - {"checkpoint-last.pth.bak"}  # no write there can damage the last one
    assert {"held_out.txt", "checkpoint-best-2.pth", "events"} <= names(run)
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
    kept = capsys.readouterr().err.rpartition("is kept in ")[2].partition(". On this machine")[0]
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


def before_step(monkeypatch, step, fault):
    monkeypatch.setattr(Run, "start_step", Run.start_step)  # so that it is restored
    at_step(step, fault)


def test_a_run_stops_writing_once_a_later_one_has_started_in_its_folder(photos, s3, monkeypatch):
    before_step(monkeypatch, 1, lambda run: s3.write(".lock", b"later"))
    with pytest.raises(RunError, match="another run has started"):
        train("pretrain", photos, s3.url)
    assert not list(downloaded(s3.url).glob("checkpoint*"))


def test_a_mistyped_bucket_is_refused_by_runs_and_tools_and_not_created(photos, s3):
    typo = f"s3://{s3.name}x/run"
    train("pretrain", photos, "local", "--max_steps 1")
    for start in (
        lambda: train("pretrain", photos, typo),
        lambda: train("pretrain", photos, "other", f"--log_dir {typo}"),
        lambda: main("embed", f"--checkpoint local --input {photos}/val --output {typo}/features.npz"),
        lambda: main("export", f"--checkpoint local --output {typo} --format safetensors"),
    ):
        with pytest.raises(UsageError, match=f'no bucket "{s3.name}x"'):
            start()
    assert f"{s3.name}x" not in [found["Name"] for found in s3.client.list_buckets()["Buckets"]]


def test_a_save_writes_each_name_once_and_the_last_checkpoint_first(photos, s3, monkeypatch):
    order = s3.note_writes(monkeypatch)
    s3.client.put_bucket_versioning(Bucket=s3.name, VersioningConfiguration={"Status": "Enabled"})
    train("pretrain", photos, s3.url, "--epochs 1")
    versions = [version["Key"] for version in s3.client.list_object_versions(Bucket=s3.name)["Versions"]]
    expected = ["run/checkpoint-last.pth", "run/checkpoint-best.pth", "run/checkpoint-0.pth"]
    assert sorted(key for key in versions if ".pth" in key) == sorted(expected)
    assert [key for key in order if ".pth" in key] == expected


def test_a_run_that_is_lost_after_its_last_checkpoint_arrived_gets_that_ones_other_names(photos, s3):
    flags = "--epochs 3 --ckpt_interval 1"
    s3.deny("PutObject", "run/checkpoint-best.pth")
    with pytest.raises(RunError, match="cannot upload"):
        train("pretrain", photos, s3.url, f"{flags} --max_steps 6")
    s3.allow()
    lose_the_machine()
    train("pretrain", photos, s3.url, f"{flags} --resume auto --max_steps 6")
    run = downloaded(s3.url)
    assert [checkpoint(run, name)["step"] for name in ("last", "best", "0")] == [6, 6, 6]


def test_where_deletes_are_denied_a_run_that_needs_them_is_refused_and_both_ways_out_work(photos, s3):
    s3.deny("DeleteObject")
    with pytest.raises(UsageError, match=r"deleting in .* is denied.*--keep_last none"):
        train("pretrain", photos, s3.url, "--keep_last 1 --max_steps 4")
    train("pretrain", photos, s3.url, "--keep_last 1 --max_steps 4 --keep_last none")
    with pytest.raises(UsageError, match=f"results.json would stay.*--resume {s3.url} and another --output_dir"):
        train("pretrain", photos, s3.url, "--resume auto")
    assert train("pretrain", photos, f"{s3.url}-2", f"--resume {s3.url}")["steps"] == 12


def test_deletes_that_are_denied_later_are_reported_and_hold_back_no_checkpoint(photos, s3, monkeypatch, capsys):
    before_step(monkeypatch, 1, lambda run: s3.deny("DeleteObject"))
    train("pretrain", photos, s3.url, "--epochs 3 --ckpt_interval 1 --keep_last 1")
    assert "checkpoint-0.pth is denied, so --keep_last keeps more" in capsys.readouterr().err
    assert checkpoint(downloaded(s3.url))["step"] == 18


def stop_while_the_server_hangs(photos, s3, monkeypatch, flags):
    """The bucket has step 4, and the disk step 8. Returns how long the signal took."""
    train("pretrain", photos, s3.url, f"{flags} --max_steps 4")
    signalled = []

    def stop(run):
        time.sleep(0.5)
        run._saver.report_failures()
        signalled.append(time.monotonic())
        os.kill(os.getpid(), signal.SIGTERM)

    with ExitStack() as hanging, monkeypatch.context() as patch:
        for name, seconds in {"WARN_SECONDS": 0.2, "STOP_SECONDS": 1}.items():
            patch.setattr(uploading, name, seconds)
        before_step(patch, 5, lambda run: hanging.enter_context(s3.hanging()))
        before_step(patch, 8, stop)
        with pytest.raises(RunError, match="nothing has arrived"):
            train("pretrain", photos, s3.url, f"{flags} --resume auto")
        return time.monotonic() - signalled[0]


def test_when_the_server_hangs_a_run_warns_answers_a_signal_and_resumes_from_the_disk(photos, s3, monkeypatch, capsys):
    flags = "--ckpt_interval 1 --keep_best 2"
    assert stop_while_the_server_hangs(photos, s3, monkeypatch, flags) < 10
    errors = capsys.readouterr().err
    assert "Checkpoints stay on this disk" in errors and f"--resume auto --output_dir {s3.url}" in errors
    main("pretrain", f"--resume auto --output_dir {s3.url}")
    assert "after step 8" in capsys.readouterr().out and not list(
        Path(os.environ["XDG_CACHE_HOME"]).glob("*/uploads/*/*.pth")
    )
    train("pretrain", photos, "unbroken", flags)
    assert_same_run(run := downloaded(s3.url), "unbroken")
    for name in ("0", "1", "best", "best-2"):
        assert checkpoint(run, name)["step"] == checkpoint("unbroken", name)["step"]


@pytest.mark.parametrize(("elsewhere", "step"), [(6, 8), (10, 10)])
def test_after_another_machine_went_on_the_newer_checkpoint_wins(elsewhere, step, photos, s3, monkeypatch, capsys):
    stop_while_the_server_hangs(photos, s3, monkeypatch, "")
    train("pretrain", photos, s3.url, f"--resume auto --max_steps {elsewhere} --cache_dir elsewhere")
    capsys.readouterr()
    train("pretrain", photos, s3.url, "--resume auto")
    assert f"after step {step}\n" in capsys.readouterr().out
    unsent = Path(os.environ["XDG_CACHE_HOME"]).glob("*/uploads/*/checkpoint-last.pth")
    assert [checkpoint(file.parent)["step"] for file in unsent] == [8] * (step != 8)


def test_a_start_does_not_wait_long_for_a_server_that_hangs(photos, s3, monkeypatch):
    monkeypatch.setattr("util.storage.ANSWER_SECONDS", 0.2)
    with s3.hanging(), pytest.raises(UsageError, match="has not answered"):
        train("pretrain", photos, s3.url, "--resume auto")


def killed_before_it_could_send(server, *run):
    def kill(run):
        run._saver.wait()
        (run.folder / ".partial-save-999999999.pth").write_bytes(b"PK, and no more")
        os.kill(os.getpid(), signal.SIGKILL)

    at_step(1, lambda run: os.kill(server, signal.SIGSTOP))
    at_step(5, kill)
    on_a_disk_of_its_own(*run)


@pytest.mark.processes
def test_hosts_resume_from_what_a_killed_master_had_not_sent(photos, s3, s3_server):
    run = ("pretrain", photos / "train", s3.url, "--ckpt_steps 2 --resume auto")
    killed = Processes(killed_before_it_could_send, s3_server.pid, *run, ranks=2)
    try:
        assert killed.wait()[0].status == -signal.SIGKILL
    finally:
        s3_server.send_signal(signal.SIGCONT)
    assert not list(downloaded(s3.url, "before").glob("checkpoint*"))
    [master, other] = in_processes(blind_to_the_masters_disk, *run, ranks=2)
    assert master.value["steps"] == other.value["steps"] == checkpoint(downloaded(s3.url))["step"]
    assert "after step 4" in master.output


@pytest.mark.parametrize(("protocol", "driver"), [("gs", "gcsfs"), ("s3", "s3fs")])
def test_a_missing_driver_is_named_with_its_install_command(protocol, driver, photos, monkeypatch):
    monkeypatch.setitem(sys.modules, driver, None)  # so that no real client can start
    monkeypatch.delitem(sys.modules["fsspec.registry"]._registry, protocol, raising=False)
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


def blind_to_the_masters_disk(*run):
    if os.environ["RANK"] != "0":
        exists = Path.exists
        Path.exists = lambda path, **how: "host-0" not in path.parts and exists(path, **how)
    return on_a_disk_of_its_own(*run)


@pytest.mark.processes
def test_hosts_that_share_no_disk_are_warned_at_the_start_and_resume_from_a_bucket(photos, url):
    [master, _] = in_processes(on_a_disk_of_its_own, "pretrain", photos, "run", ranks=2)
    assert master.output.index("not every host can read run") < master.output.index("epoch 1/2")
    for flags in ("--max_steps 2", "--resume auto"):
        [master, _] = in_processes(on_a_disk_of_its_own, "pretrain", photos, url, flags, ranks=2)
        assert master.value and "not every host" not in master.output
    assert_same_run(downloaded(url), "host-0/run")


def stopped_then_resumed_on_another_machine(bucket):
    small = "--embed_dim 16 --depth 1 --num_heads 2 --decoder_embed_dim 8 --decoder_depth 1 --decoder_num_heads 2"
    short = "--train_images 64 --val_images 16 --batch_size 8 --epochs 2 --warmup_epochs 0.5 --log_interval 1"
    at_step(3, lambda run: os.kill(os.getpid(), signal.SIGTERM))
    with pytest.raises(Interrupted, match=f"which is saved.*{bucket}"):
        main("pretrain", f"--xla {small} {short} --probe_interval none --output_dir {bucket}")
    lose_the_machine()
    assert not list(Path().glob("[!.]*")) and checkpoint(downloaded(bucket, ".stopped"))["step"] == 3
    return main("pretrain", f"--xla --resume auto --output_dir {bucket}")


@pytest.mark.xla
@pytest.mark.processes
def test_on_two_xla_replicas_the_sample_is_stopped_and_finished_from_a_bucket(url):
    [ended] = in_processes(on_replicas, stopped_then_resumed_on_another_machine, url)
    results = ended.value
    assert (results["devices"], results["steps"], results["stopped_by"]) == (2, 8, None)
    assert "built-in sample" in ended.output and [line["epoch"] for line in log_lines(downloaded(url))] == [0, 1]


def test_a_folder_that_fsspec_would_take_for_a_pattern_is_refused(photos):
    with pytest.raises(UsageError, match="for a pattern"):
        train("pretrain", photos, "memory://runs/try[1]")
