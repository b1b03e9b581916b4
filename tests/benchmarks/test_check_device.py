"""`make check-device`, as far as a machine without an accelerator can try it."""

import json
import time
from pathlib import Path

import pytest
from filelock import FileLock

import main_biggan
import main_cifar
import main_finetune
import main_linprobe
import main_pretrain
from benchmarks import check_device
from benchmarks.check_device import run_check
from benchmarks.device_checks import Check, agreement_checks, checks_for
from benchmarks.speed import SpeedOptions, chosen_cases
from util.config import parse_options
from util.errors import RunError, UsageError

OPTIONS = {
    "main_pretrain.py": (main_pretrain.PretrainOptions, "mae"),
    "main_finetune.py": (main_finetune.FinetuneOptions, "finetune"),
    "main_linprobe.py": (main_linprobe.ProbeOptions, "linprobe"),
    "main_cifar.py": (main_cifar.CifarOptions, "cifar"),
    "main_biggan.py": (main_biggan.BigGANOptions, "biggan"),
}


def python(code, name="check", **settings):
    return Check(name, ["-c", code], str.strip, **settings)


@pytest.mark.parametrize("kind", ["gpu", "tpu"])
def test_an_accelerators_commands_parse_and_put_every_recipe_on_it(kind, tmp_path):
    on_device = set()
    for check in checks_for(kind, 2, tmp_path):
        script, *flags = check.arguments
        if script in OPTIONS:
            options = parse_options(OPTIONS[script][0], flags, OPTIONS[script][1])
            if options.xla if kind == "tpu" else options.device == "cuda":
                on_device.add(script)
        elif check.is_benchmark:
            assert chosen_cases(parse_options(SpeedOptions, flags[1:]), kind) == [check.name]
    assert on_device == OPTIONS.keys()


@pytest.mark.processes
def test_a_report_without_an_accelerator_says_so():
    report = check_device.main(["--device", "cpu", "--only", "pretrain", "--output_dir", "out"])
    assert report == Path("out/report.txt").read_text()
    assert "2 steps on 1 × CPU" in report and "1 passed" in report and "NO GPU OR TPU WAS CHECKED" in report


def test_a_device_that_was_asked_for_and_is_missing_is_an_error(monkeypatch):
    monkeypatch.setattr(check_device, "find_device", lambda: ("cpu", "no accelerator"))
    with pytest.raises(UsageError, match=r"--device gpu .* no accelerator"):
        check_device.main(["--device", "gpu"])


def test_a_failure_is_reported_with_its_last_words_and_the_other_checks_go_on(monkeypatch):
    checks = [python("raise ValueError('the cause')"), python("print('fine')"), python("", needs="absent_package")]
    monkeypatch.setattr(check_device, "checks_for", lambda *_: checks)
    with pytest.raises(RunError, match="1 FAILED, 1 passed, 1 not run"):
        check_device.main(["--device", "cpu", "--output_dir", "out"])
    assert all(words in Path("out/report.txt").read_text() for words in ("the cause", "fine", "needs absent_package"))


def test_a_hang_fails_and_its_workers_are_ended(tmp_path, monkeypatch):
    monkeypatch.setattr(check_device, "HANG_SECONDS", 2)
    lock = tmp_path / "lock"
    code = f"import fcntl, os, time; file = open({str(lock)!r}, 'w'); fcntl.flock(file, 2); os.fork(); time.sleep(60)"
    outcome = run_check(python(code), 100, tmp_path / "log")
    assert outcome.status == "FAILED" and "no end after 2 s" in outcome.words and lock.exists()
    with FileLock(lock, timeout=5):  # which the forked child would still hold
        pass


def test_what_the_time_cuts_short_is_not_counted_as_passed_or_failed(tmp_path):
    started, slow = time.monotonic(), python("import time; time.sleep(60)", is_benchmark=True)
    assert [run_check(slow, seconds, tmp_path / "log").status for seconds in (0.2, 0)] == ["not run"] * 2
    assert time.monotonic() - started < 30


def test_a_device_whose_loss_is_not_the_cpus_fails(tmp_path):
    reference, close, far = agreement_checks({"close": [], "far": []}, tmp_path)
    for check, loss in ((reference, 0.5), (close, 0.50001), (far, 0.501)):
        Path(check.arguments[-1]).mkdir()
        Path(check.arguments[-1], "results.json").write_text(json.dumps({"val_loss": loss, "hardware": "a device"}))
    assert "by 2.0e-05" in close.read("")
    with pytest.raises(RunError, match=r"by 2\.0e-03"):
        far.read("")
