import json
import re
import time
from functools import partial
from itertools import count
from pathlib import Path

import pytest
import torch
from support import fork_server
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.flop_counter import FlopCounterMode

from benchmarks import decoding, lean_step, long_sequence, peers, speed, time_to_accuracy
from benchmarks.cases import CASES, Case
from benchmarks.peak import training_flops
from benchmarks.timing import Device, Timing, Variant, time_in_turns
from main_pretrain import PretrainOptions
from models import MAE_SIZES, VIT_SIZES, MAEConfig, ViTConfig, build, load
from util.config import parse_options


def parameters(model):
    return sum(parameter.numel() for name, parameter in model.named_parameters() if "pos" not in name)


def test_the_peer_is_our_model_and_does_the_operations_that_both_are_credited_with():
    config = MAEConfig(**MAE_SIZES["mae_vit_micro_patch4"], input_size=32)
    theirs = peers.transformers_mae(config)
    assert parameters(theirs) == parameters(build(config))
    with sdpa_kernel(SDPBackend.MATH), FlopCounterMode(display=False) as counter:
        theirs(pixel_values=torch.randn(1, 3, 32, 32)).loss.backward()
    assert training_flops(config) == counter.get_total_flops()


def test_a_classifier_does_the_operations_that_it_is_credited_with():
    config = ViTConfig(**VIT_SIZES["vit_micro_patch4"], input_size=32, nb_classes=10)
    with sdpa_kernel(SDPBackend.MATH), FlopCounterMode(display=False) as counter:
        build(config)(torch.randn(1, 3, 32, 32)).sum().backward()
    assert training_flops(config) == counter.get_total_flops()


def test_a_share_is_the_median_of_the_rounds_ratios():
    assert Timing(0, 0, [1, 8, 3]).share_of(Timing(0, 0, [4, 4, 6])) == 0.5


def test_ratios_pair_the_rounds_and_charge_the_set_up():
    case = Case("", [Variant("peer", print), Variant("ours", print)], batch=10, batches=2, flops=5, epoch=100)
    peer, own = Timing(0, 0, [8, 16, 12], [4, 4, 1]), Timing(10, 0, [2, 6, 4], [0, 0, 0])
    first, second = speed.summarise(case, [peer, own], peak=100)
    assert (first["batch_ms"], first["waiting"], first["spread"]) == (6000, 0.25, 2 / 6)
    assert (second["ratio"], second["images_per_second"], second["of_peak"]) == pytest.approx((2, 10 / 3, 1 / 6))


def sleeper(pace, loading, computing):
    time.sleep(0.3)
    for step in pace.over(time.sleep(loading) or step for step in count()):
        time.sleep(0.5 if step == 0 else computing)


@pytest.mark.processes
def test_timing_keeps_set_up_compilation_waiting_and_the_others_turns_apart():
    fork_server()
    variants = [Variant(str(s), partial(sleeper, loading=0.02, computing=s)) for s in (0.02, 0.1)]
    for timing, seconds in zip(time_in_turns(variants, Device("cpu", False, "fp32"), 2, 3), (0.08, 0.24), strict=True):
        assert timing.set_up >= 0.3 and timing.warm_up >= 0.5 and len(timing.rounds) == 3
        assert seconds <= min(timing.rounds) < seconds + 0.07 and 0.04 <= min(timing.waited) < 0.08


def trial(*cases):
    flags = ["--trial", "--rounds", 1, "--device", "cpu", "--precision", "fp32", "--output", "out.json"]
    fork_server()
    speed.main([*flags, "--only", *cases])
    return json.loads(Path("out.json").read_text())["cases"]


@pytest.mark.processes
def test_every_case_runs_without_data_or_network():
    names = [name for name in CASES if name != "xla_loop"]
    cases = trial(*names)
    assert list(cases) == names and all(row["images_per_second"] > 0 for rows in cases.values() for row in rows)


@pytest.mark.xla
@pytest.mark.processes
def test_the_recipe_executes_one_xla_graph_a_step_however_often_it_logs():
    assert [row["graphs"] for row in trial("xla_loop")["xla_loop"]] == [1, 1, 1]


@pytest.mark.parametrize("name", ["exact", "fast", "fastest"])
def test_the_shipped_configs_are_the_studys_longest_runs(name):
    arm = time_to_accuracy.ARMS[name]
    flags = [
        *time_to_accuracy.flags_of(arm, arm.stages),
        "--epochs",
        arm.epochs[-1],
        "--warmup_epochs",
        arm.epochs[-1] / 10,
    ]
    assert parse_options(PretrainOptions, flags, "mae") == parse_options(
        PretrainOptions, ["--config", f"sample_{name}"], "mae"
    )


@pytest.mark.processes
def test_the_autoencoders_shortcuts_can_be_timed():
    fork_server()
    shares = lean_step.main(["--input_size", 16, "--batch_size", 2, "--steps", 1, "--rounds", 1, "--device", "cpu"])
    assert list(shares) == list(lean_step.PATHS) and min(shares.values()) > 0


@pytest.mark.processes
def test_the_parts_of_loading_a_jpeg_can_be_timed(capsys):
    fork_server()
    decoding.main(["--images", "4", "--rounds", "5"])
    shares = dict(re.findall(r"(.+): .* ([\d.]+) of the first", capsys.readouterr().out))
    assert shares.pop("torchvision, in all") == "1.00" and len(shares) == 3 and min(map(float, shares.values())) > 0


def test_the_long_sequence_study_fine_tunes_all_its_arms_at_one_length(scenes):
    flags = "--size 32 --pretraining_epochs 1 --epochs 1 --longer_epochs 2 --seeds 3"
    scores = long_sequence.main(f"--data_path {scenes} --output_dir study {flags}".split())
    assert list(scores) == ["plain", "long", "scratch", "scratch-longer"]
    assert {load(f"study/{arm}-seed3").backbone.config.grid for arm in scores} == {(4, 4)}
    plain, long = (load(f"study/{arm}-pretraining-seed3").config for arm in ("plain", "long"))
    assert (plain.grid, plain.mask_downsampling, long.grid, long.mask_downsampling) == ((2, 2), 1, (4, 4), 2)
