"""A loss may return more metrics by name, and the gradient's norm is logged the same way."""

import pytest
import torch
from support import log_lines, train
from torch import nn

from engine_pretrain import Monitor, train_steps
from util.errors import UsageError
from util.phase import Phase


class Board:
    def __init__(self):
        self.scalars = {}

    def add_scalar(self, tag, value, position):
        self.scalars[tag] = value


def phase_of(loss, **settings):
    """Its weights stay at (3, 4), and `loss` gets the prediction."""
    model = nn.Linear(2, 1, bias=False)
    model.weight.data = torch.tensor([[3.0, 4.0]])
    return Phase(model, torch.optim.SGD(model.parameters()), lambda x: loss(model(x)), lambda epoch: 0.0, **settings)


def test_metrics_are_means_over_a_windows_images_and_only_the_loss_is_trained_on(capsys):
    batches = [torch.tensor([[1.0, 0.0]] * 3), torch.tensor([[0.0, 1.0]])]
    phase = phase_of(lambda y: {"square": y.square().mean(), "loss": y.mean()}, accum_iter=2, clip_grad=0.01)
    means = train_steps([phase], batches, "cpu", 0, Monitor(board := Board()))
    expected = {"loss": 13 / 4, "square": 43 / 4}
    expected["grad_norm"] = (0.75**2 + 0.25**2) ** 0.5  # before the clipping
    assert means == pytest.approx(expected | {"lr": 0})
    assert board.scalars == pytest.approx({f"train_{name}": value for name, value in expected.items()} | {"lr": 0})
    assert "square 10.7500" in capsys.readouterr().out


def test_phases_have_their_own_norms_and_need_not_log_alike():
    first = phase_of(lambda y: {"loss": 3 * y.mean(), "broken": y.mean() / 0, "raw": y.mean()}, name="D")
    second = phase_of(lambda y: 4 * y.mean(), name="G")
    means = train_steps([first, second], [torch.tensor([[1.0, 0.0]])] * 2, "cpu", 0, Monitor(board := Board()))
    assert [board.scalars[f"train_{name}grad_norm"] for name in ("D_", "G_", "")] == pytest.approx([3, 4, 5])
    norms = {"D_grad_norm": 3, "G_grad_norm": 4, "grad_norm": 5}
    assert means == pytest.approx({"loss": 21, "D_loss": 9, "G_loss": 12, "raw": 3, "lr": 0} | norms)


@pytest.mark.parametrize(
    ("loss", "message"),
    [
        (lambda y: {"total": y.mean()}, 'returns "loss"'),
        (lambda y: {"loss": y.mean(), "rows": y}, '"rows" of the loss must be a tensor of one number'),
        (lambda y: {"loss": y.mean(), f"at_{len(y)}": y.mean()}, "the same names at every step"),
    ],
)
def test_a_malformed_loss_is_explained(loss, message):
    with pytest.raises(UsageError, match=message):
        train_steps([phase_of(loss)], [torch.ones(2, 2), torch.ones(3, 2)], "cpu", 0, Monitor())


def test_under_fp16_the_logged_norm_is_the_unscaled_one(photos):
    for precision in ("fp32", "fp16"):
        train("pretrain", photos, precision, f"--precision {precision} --epochs 1 --lr 0")
    assert log_lines("fp16")[0]["train_grad_norm"] == pytest.approx(log_lines("fp32")[0]["train_grad_norm"], rel=0.1)
