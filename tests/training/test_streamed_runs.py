"""Runs on shards that are fetched from a web server or from the S3 server."""

import os
import shutil
import signal
import time
from pathlib import Path

import numpy as np
import pytest
from layouts import shard
from s3_server import downloaded
from shard_server import numbered, serving_shards, write_shards
from stand_ins.xla_replicas import on_replicas
from support import (
    OF_THE_WEIGHTS,
    Processes,
    assert_same_moments,
    assert_same_run,
    at_step,
    checkpoint,
    in_processes,
    main,
    train,
)

from data_pipeline.digests import digest
from data_pipeline.streaming import read_ahead, transfers
from util.errors import RunError, UsageError


@pytest.fixture
def web(tmp_path, monkeypatch):
    monkeypatch.setattr(transfers, "PAUSES", (0.0,))
    with serving_shards(tmp_path / "set") as server:
        yield server


def digests(numbers):
    return sorted(digest(numbered(number)) for number in numbers)


def failing_after(web, count, fault="error"):
    """The shards that are first asked for after so many others never arrive."""
    web.fetched.clear()
    web.before = lambda name, nth: fault if list(web.fetched).index(name) >= count else None


def test_a_run_starts_at_once_saves_when_a_shard_fails_and_ends_the_same_from_an_empty_cache(web):
    flags = f"--max_cache_gb {write_shards('set', 24) / 2e9} --depth 1 --resume auto"
    url = f"{web.url}/train-{{00..23}}.tar?token=secret"
    train("pretrain", url, "first", f"{flags} --max_steps 1 --cache_dir first-cache")
    assert web.fetched.total() <= 18
    results = train("pretrain", url, "unbroken", flags)
    failing_after(web, 20)
    with pytest.raises(RunError, match=r"cannot fetch \S+train-\d+\.tar, .* Step \d+ is saved. To continue"):
        train("pretrain", url, "run", f"{flags} --cache_dir a")
    assert 0 < checkpoint("run")["step"] < results["steps"] / 2
    assert not [file for file in Path("run").iterdir() if b"secret" in file.read_bytes()]
    failing_after(web, 24)
    Path("set/sizes.json").unlink()  # the checkpoint has the counts
    train("pretrain", url, "run", f"{flags} --cache_dir b --num_workers 1")
    assert_same_run("run", "unbroken")

    held = [int(line.partition(":")[2].removesuffix(".png")) for line in Path("run/held_out.txt").read_text().split()]
    record = checkpoint("run")["record"]
    assert len(held) == 19 and record["held_out"].tolist() == digests(held)
    assert record["unlabelled"].tolist() == digests(set(range(192)) - set(held))
    tuned = train("linprobe", "set", "probe", f"{OF_THE_WEIGHTS} --finetune run --max_steps 1")
    assert Path("probe/held_out.txt").read_text() == Path("run/held_out.txt").read_text()
    assert tuned["seen_without_labels"] == 0

    os.utime("set/train-07.tar", (1e9, 1e9))
    with pytest.raises(UsageError, match=r"have changed, come or gone: train-07\.tar"):
        train("pretrain", url, "first", flags)


def test_a_held_out_images_copy_in_an_unread_shard_is_not_trained_on(web, capsys):
    write_shards("set")
    shard(
        Path("val.tar"),
        {f"{n}.{kind}": each for n in (3, 30, 60, 90, 500) for kind, each in {"png": numbered(n), "cls": b"0"}.items()},
    )
    results = train("pretrain", web.url, "run", "--val_data val.tar --epochs 1 --depth 1")
    assert checkpoint("run")["record"]["unlabelled"].tolist() == digests(set(range(96)) - {3, 30, 60, 90})
    assert "is a copy of a held-out image" in capsys.readouterr().err and results["seen_without_labels"] == 0


def test_shards_of_one_class_each_are_all_mixed_and_scored_on_every_class(web):
    half = write_shards("set", 9, 16, label=lambda number: number // 48) / 2e9
    train("pretrain", web.url, "mae", "--max_steps 1 --depth 1 --val_share 0.2")
    results = train("linprobe", web.url, "probe", f"{OF_THE_WEIGHTS} --finetune mae --max_steps 1")
    assert min(entry["n"] for entry in results["per_class"].values()) >= 4
    with pytest.raises(UsageError, match="sorted by class"):
        train("linprobe", web.url, "other", f"--max_cache_gb {half} --cache_dir cache")


@pytest.mark.parametrize(
    ("recipe", "flags"),
    [("finetune", "--balance"), ("cifar", ""), ("biggan", "--extractor none"), ("distill", ""), ("adapt", "")],
)
def test_other_recipes_train_from_a_url_and_resume_exactly(recipe, flags, web):
    write_shards("set", 6)
    write_shards("set", 1, split="val", first=100, counts=False)
    train(recipe, web.url, "unbroken", f"{flags} --max_steps 3")
    train(recipe, web.url, "run", f"{flags} --max_steps 1")
    train(recipe, web.url, "run", f"{flags} --max_steps 3 --resume auto --cache_dir empty")
    assert_same_run("run", "unbroken")


def test_tools_read_a_url_as_they_read_the_disk(web):
    write_shards("set", 4)
    train("linprobe", web.url, "run", "--max_steps 1")
    for name, data in {"near": "set", "far": web.url}.items():
        main("embed", f"--checkpoint run --input {data} --output {name}.npz")
        assert train("linprobe", data, f"{name}-score", "--eval --resume run")["n"] == 3
    assert np.array_equal(np.load("near.npz")["features"], np.load("far.npz")["features"])
    assert main("check_data", f"--data_path {web.url}")["splits"] == main("check_data", "--data_path set")["splits"]


def on_own_host(url, output, flags):
    transfers.PAUSES, read_ahead._PATIENCE_SECONDS = (0.0,), 0.1
    return train("pretrain", url, output, f"{flags} --cache_dir {output}-cache-{os.environ.get('RANK')}")


@pytest.mark.processes
def test_two_hosts_fetch_a_half_each_fail_together_and_agree_with_one(web):
    write_shards("set", 24)
    flags = "--effective_batch_size 16 --epochs 1 --depth 1 --val_images 4 --resume auto"
    train("pretrain", web.url, "alone", flags)
    web.fetched.clear()
    assert in_processes(on_own_host, web.url, "two", flags, ranks=2)[0].value["steps"] == 12
    fetched = [len(list(Path(f"two-cache-{rank}/shards").iterdir())) for rank in range(2)]
    assert 12 <= min(fetched) <= max(fetched) <= 12 + 1 + 2  # one that they share, and two with held-out images
    assert_same_moments("two", "alone")
    assert checkpoint("two")["record"]["unlabelled"].tolist() == checkpoint("alone")["record"]["unlabelled"].tolist()

    failing_after(web, 23)
    for rank in in_processes(on_own_host, web.url, "failed", flags, ranks=2):
        assert rank.status == 1 and f"{list(web.fetched)[23]}, in 2 attempts" in rank.output
    assert 0 < checkpoint("failed")["step"] < 12


@pytest.mark.processes
def test_a_run_that_waits_for_a_silent_server_still_saves_at_a_signal(web):
    write_shards("set", 24)
    failing_after(web, 18, "hang")
    run = Processes(on_own_host, web.url, "run", "--depth 1 --val_images 4 --log_interval 1")
    run.wait_for("epoch 1/2")
    while len(web.fetched) <= 18:
        time.sleep(0.01)
    os.kill(run.processes[0].pid, signal.SIGTERM)
    [ended] = run.wait(40)
    assert ended.status == 143 and checkpoint("run")["step"] > 0, ended.output


def killed_at(step, *run):
    def kill(run):
        run._saver.flush()
        os.kill(os.getpid(), signal.SIGKILL)

    at_step(step, kill)
    return train(*run)


@pytest.mark.xla
@pytest.mark.processes
def test_two_xla_replicas_train_from_a_bucket_with_half_a_cache_are_killed_and_finish_elsewhere(s3):
    half = write_shards("set", 16) / 2e9
    for file in Path("set").iterdir():
        s3.write(f"data/{file.name}", file.read_bytes())
    data, flags = f"{s3.url}/data", f"--xla --depth 1 --max_cache_gb {half} --ckpt_steps 3 --resume auto"
    assert in_processes(on_replicas, train, "pretrain", data, "unbroken", flags)[0].value["steps"] == 16
    [killed] = in_processes(on_replicas, killed_at, 12, "pretrain", data, f"{s3.url}/run", f"{flags} --cache_dir a")
    assert "was killed by SIGKILL" in killed.output, killed.output
    assert sum(file.stat().st_size for file in Path("a/shards").iterdir()) <= half * 1e9
    shutil.rmtree("a")
    [ended] = in_processes(on_replicas, train, "pretrain", data, f"{s3.url}/run", f"{flags} --cache_dir b")
    assert ended.value["steps"] == 16 and "after step 9" in ended.output
    assert_same_run(downloaded(f"{s3.url}/run"), "unbroken")
