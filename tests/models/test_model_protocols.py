"""A subclass, a wrapper or a copy of a model computes its own loss."""

import copy
from argparse import Namespace

import pytest
import torch
from test_mae import SMALL
from torch import nn

import models
from engine_pretrain import train_one_epoch
from models import MAEConfig, MaskedAutoencoder, NamedNetConfig
from models.patches import masks_from_noise
from training.options import RunOptions
from training.placement import place, seeded
from util import misc
from util.sync_batch_norm import synchronise_batch_norm

CONFIG = MAEConfig(**SMALL, input_size=16, cross_decoder=True, pred_share=0.5)


class OwnErrors(MaskedAutoencoder):
    def errors(self, pred, targets):
        return 3 * super().errors(pred, targets)


class OwnLosses(MaskedAutoencoder):
    def losses(self, imgs, pred, mask):
        plain = super().losses(imgs, pred, mask)
        return {"loss": 3 * plain, "plain": plain}


class OwnForward(MaskedAutoencoder):
    def forward(self, imgs, ids_keep, ids_restore):
        loss, pred, mask = super().forward(imgs, ids_keep, ids_restore)
        return 3 * loss, pred, mask


class OwnOutput(MaskedAutoencoder):
    def forward(self, *inputs, output="all"):
        return 3 * super().forward(*inputs, output=output)


class Holder(nn.Module):
    def __init__(self, inner, name="net"):
        super().__init__()
        self.add_module(name, inner)

    def forward(self, imgs, ids_keep, ids_restore):
        return next(self.children())(imgs, ids_keep, ids_restore)


WRAPPERS = {
    "bare": lambda model: model,
    "compiled": lambda model: torch.compile(model, backend="eager"),
    "parallel": nn.DataParallel,
    "holder": Holder,
    "holder named as DDP's": lambda model: Holder(model, "module"),
}


def one_step(model_class, wrap=WRAPPERS["bare"]):
    with seeded(0):
        model = model_class(CONFIG)
        batch = torch.randint(256, (3, 3, 16, 16)).byte(), *masks_from_noise(torch.rand(3, 16), (4, 4), 0.75)
    args = Namespace(lr=1.0, min_lr=1.0, warmup_epochs=0, epochs=1, accum_iter=1)
    with torch.compiler.set_stance("force_eager"):
        metrics = train_one_epoch(wrap(model), [batch], torch.optim.SGD(model.parameters()), "cpu", 0, None, args=args)
    return metrics, model.decoder_pred.bias.detach()


@pytest.mark.parametrize(
    ("model_class", "wrapper"),
    [(each, name) for each in (OwnErrors, OwnLosses, OwnForward) for name in WRAPPERS]
    + [(OwnOutput, name) for name in ("bare", "compiled", "parallel")],
)
def test_a_subclass_trains_on_its_own_loss_in_any_wrapper(model_class, wrapper):
    (plain, moved), (metrics, found) = one_step(MaskedAutoencoder), one_step(model_class, WRAPPERS[wrapper])
    assert metrics["loss"] == pytest.approx(3 * plain["loss"])
    torch.testing.assert_close(found, 3 * moved)
    if model_class is OwnLosses:
        assert metrics["plain"] == pytest.approx(plain["loss"])


@pytest.mark.parametrize(
    "misread", [lambda result: result[0], lambda result: (2 * result[0], *result[1:]), lambda result: dict([result])]
)
def test_a_forward_that_passes_output_on_and_misreads_the_result_is_refused(misread):
    class Unaware(MaskedAutoencoder):
        def forward(self, *inputs, **keywords):
            return misread(super().forward(*inputs, **keywords))

    with pytest.raises(ValueError, match="each image's loss"):
        one_step(Unaware)


@pytest.mark.parametrize("cross_decoder", [False, True])
def test_a_copy_of_a_recomputing_model_runs_and_recomputes_its_own_blocks(cross_decoder):
    config = MAEConfig(**SMALL, input_size=16, cross_decoder=cross_decoder)
    original, plain = (
        place(MaskedAutoencoder(config), RunOptions(activation_checkpointing=True)),
        MaskedAutoencoder(config),
    )
    teacher, calls = copy.deepcopy(original), []
    teacher.load_state_dict(plain.state_dict())
    teacher.decoder_blocks[0].norm2.register_forward_pre_hook(lambda *_: calls.append(1))
    batch = torch.randn(2, 3, 16, 16), *masks_from_noise(torch.rand(2, 16), (4, 4), 0.75)
    for model in (teacher, plain):
        model(*batch)[0].backward()
    torch.testing.assert_close(*([p.grad for p in model.parameters()] for model in (teacher, plain)))
    assert len(calls) == 2 and all(p.grad is None for p in original.parameters())


def test_no_modules_forward_is_patched(monkeypatch):
    resnet = models.build(NamedNetConfig(model="test_resnet", input_size=32, nb_classes=3))
    autoencoder = place(MaskedAutoencoder(CONFIG), RunOptions(activation_checkpointing=True))
    monkeypatch.setitem(misc.XLA_CFG, "is_xla", True)
    synchronise_batch_norm(synchronise_batch_norm(resnet, False), False)
    assert type(resnet.bn1) is not nn.BatchNorm2d and isinstance(resnet.bn1, nn.BatchNorm2d)
    assert not [module for model in (resnet, autoencoder) for module in model.modules() if "forward" in vars(module)]


def test_a_vit_gives_the_tokens_of_the_kept_patches_and_sees_no_other():
    model, imgs = models.build(CONFIG.as_classifier()), torch.randn(1, 3, 16, 16)
    keep, changed = torch.tensor([[2, 0, 1]]), imgs.clone()
    changed[:, :, 4:] = 0
    torch.testing.assert_close(model(imgs, "tokens", keep), model(changed, "tokens", keep))
    shuffled = torch.randperm(16)
    torch.testing.assert_close(model(imgs, "tokens", shuffled[None]), model(imgs, "tokens")[:, shuffled])
