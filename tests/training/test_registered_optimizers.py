"""Optimizers that a plugin registers: any recipe takes them, and resumes them exactly."""

from pathlib import Path

import pytest
import torch
from stand_ins.pretend_cuda import pretend_cuda
from support import assert_same_run, checkpoint, in_processes, train

from training.optimizers import OPTIMIZERS, build_optimizer, register_optimizer
from util.errors import UsageError

RUNS = {"whole": "--train_images 16 --ckpt_interval 1", "resumed": "--train_images 16 --resume whole/checkpoint-0.pth"}


class Odd(torch.optim.Optimizer):
    """Keeps state in every place and type that an optimizer can."""

    def __init__(self, groups):
        super().__init__(groups, {"lr": 0.0, "count": 0, "damping": 1.0})
        self.drift = 1.0

    @torch.no_grad()
    def step(self):
        self.drift *= 0.9
        self.state["calls"] = self.state.get("calls", 0) + 1
        for group in self.param_groups:
            group["count"] += 1
            for parameter in (p for p in group["params"] if p.grad is not None):
                state, gradient = self.state[parameter], parameter.grad
                group["seen"] = group.get("seen", 0) + gradient.double().norm()
                state["step"] = state.get("step", 0) + 1
                state["signs"] = state.get("signs", 0) + gradient.sign().to(torch.int8)
                state["recent"] = [*state.get("recent", [])[-1:], gradient.double().mean()]
                assert type(state["step"]) is int and state["signs"].dtype == torch.int8
                slowing = group["count"] + state["step"] + self.state["calls"] + group["seen"] + sum(state["recent"])
                parameter.sub_(group["lr"] * self.drift * group["damping"] * state["signs"] / slowing)

    def state_dict(self):
        return super().state_dict() | {"drift": self.drift}

    def load_state_dict(self, state):
        super().load_state_dict(state)
        self.drift = state["drift"]


def register():
    register_optimizer("odd")(lambda groups, setting: Odd(groups))
    for kind in (torch.optim.Adafactor, torch.optim.NAdam, torch.optim.ASGD, torch.optim.Adagrad):
        register_optimizer(kind.__name__.lower())(lambda groups, setting, kind=kind: kind(groups, setting.lr))


@pytest.fixture(autouse=True)
def registered(monkeypatch):
    monkeypatch.setattr(OPTIMIZERS, "added", {})
    register()


def train_registered(*run):
    register()
    return train(*run)


@pytest.mark.parametrize(
    ("recipe", "name", "moment"),
    [
        ("pretrain", "odd", "signs"),
        ("finetune", "adafactor", "row_var"),
        ("linprobe", "nadam", "mu_product"),
        ("linprobe", "adagrad", "sum"),
        ("cifar", "asgd", "eta"),
    ],
)
def test_a_registered_optimizer_trains_and_resumes_exactly(recipe, name, moment, photos):
    for folder, flags in RUNS.items():
        train(recipe, photos, folder, f"{flags} --optimizer {name} --lr 0.01")
    assert any(moment in state for key, state in checkpoint("whole")["optimizer"]["state"].items() if key != "calls")
    assert_same_run("resumed", "whole")


@pytest.mark.processes
@pytest.mark.xfail(torch.__version__ >= "2.14", reason="PyTorch's own Adafactor fails there on a sharded class token")
def test_factored_state_resumes_exactly_under_fsdp(photos):
    for folder, flags in RUNS.items():
        flags += " --optimizer adafactor --fsdp --depth 1 --batch_size 4"
        assert in_processes(train_registered, "pretrain", photos, folder, flags, ranks=2)[0].value["steps"] == 4
    assert_same_run("resumed", "whole")


@pytest.mark.skipif(torch.cuda.is_available(), reason="the stand-in must not share a process with a GPU")
def test_a_scalar_that_the_optimizer_keeps_on_the_host_resumes_there(photos):
    train("linprobe", photos, "run", "--optimizer nadam --max_steps 1")
    with pretend_cuda() as device:
        train("linprobe", photos, "run", "--optimizer nadam --max_steps 4 --resume auto --device cuda --num_workers 0")
    assert device.operators > 100 and not device.waits


def test_a_resumed_run_keeps_the_groups_state_and_takes_its_own_settings(photos):
    train("linprobe", photos, "run", "--optimizer odd --max_steps 2")
    train("linprobe", photos, "run", "--optimizer odd --max_steps 3 --resume run --weight_decay 0.25")
    group = checkpoint("run")["optimizer"]["param_groups"][1]
    assert (group["count"], group["weight_decay"]) == (3, 0.25)


def test_another_optimizer_is_refused_by_name_also_where_the_checkpoint_names_none(photos):
    train("pretrain", photos, "run", "--max_steps 1")
    saved = checkpoint("run")
    del saved["args"]["optimizer"]
    torch.save(saved, "older.pth")
    for source in ("run", "older.pth"):
        with pytest.raises(UsageError, match="--optimizer adamw, whose state nadam cannot continue"):
            train("pretrain", photos, "run" if source == "run" else "other", f"--resume {source} --optimizer nadam")


def test_a_plugin_file_supplies_the_name_and_must_return_an_optimizer(photos):
    with pytest.raises(UsageError, match=r'not "forgetful".*--plugin'):
        train("linprobe", photos, "run", "--optimizer forgetful")
    Path("forgetful.py").write_text(
        "from training.optimizers import register_optimizer\nregister_optimizer('forgetful')(lambda *given: None)"
    )
    with pytest.raises(UsageError, match=r'"forgetful" must return a torch.optim.Optimizer'):
        train("linprobe", photos, "run", "--optimizer forgetful --plugin forgetful.py")


def test_an_optimizer_that_loses_parameters_is_refused_and_one_that_loses_layer_decay_is_warned_of(capsys):
    model = torch.nn.Linear(2, 2)
    groups = [{"params": [model.weight], "lr_scale": 0.5}, {"params": [model.bias]}]
    register_optimizer("first")(lambda groups, setting: torch.optim.SGD(groups[:1]))
    register_optimizer("flat")(lambda groups, setting: torch.optim.SGD(setting.model.parameters()))
    with pytest.raises(UsageError, match='"first" leaves out bias'):
        build_optimizer("first", model, groups, 0.1)
    build_optimizer("nadam", model, groups, 0.1)
    assert "--layer_decay" not in "".join(capsys.readouterr())
    build_optimizer("flat", model, groups, 0.1)
    assert "--layer_decay has no effect" in "".join(capsys.readouterr())
