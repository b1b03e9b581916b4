"""A whole step against a plain computation that shares no code with the package, and the same work on two ranks."""

import os
import shutil

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from stand_ins.xla_replicas import on_replicas
from support import checkpoint, in_processes, main, train
from test_scores import save_tiny_dinov2
from torch.testing import assert_close

from engine_gan import gan_phases
from engine_pretrain import Monitor, train_steps
from evaluation.shares import shared_out
from models import ModelCard
from models.biggan import BigGANConfig, Discriminator, Generator, GeneratorDiscriminator
from recipes.gan.options import BigGANOptions, make_gan_plan
from training.averaging import WeightAverage
from training.optimizers import adamw
from util import misc
from util.cache import cache_folder
from util.errors import NotFinite

CONFIG = BigGANConfig(resolution=32, n_classes=3, G_ch=2, D_ch=2, dim_z=6, G_attn="0", D_attn="16")


class Plain:
    """A network as a dict of float64 tensors, computed as the papers describe it."""

    def __init__(self, network):
        self.state = {key: value.double() for key, value in network.state_dict().items()}
        self.weights = {key: self.state[key].requires_grad_() for key, _ in network.named_parameters()}

    def normalised(self, layer):
        weight = self.state[f"{layer}.weight"]
        matrix = weight.flatten(1)
        v = F.normalize(self.state[f"{layer}.u0"] @ matrix).detach()
        u = self.state[f"{layer}.u0"] = F.normalize(v @ matrix.T).detach()
        return weight / (u @ matrix @ v.T).squeeze()

    def conv(self, layer, x):
        return F.conv2d(x, self.normalised(layer), self.state.get(f"{layer}.bias"), padding="same")

    def generate(self, z, labels):
        def norm(x, gain, bias):
            return F.batch_norm(x, None, None, training=True) * gain[..., None, None] + bias[..., None, None]

        def conditional(layer, x):
            return norm(x, 1 + self.state[f"{layer}.gain.weight"][labels], self.state[f"{layer}.bias.weight"][labels])

        x = F.linear(z, self.normalised("linear"), self.state["linear.bias"]).view(len(z), -1, 4, 4)
        for block in (f"blocks.{index}.0" for index in range(3)):
            h = self.conv(f"{block}.conv1", F.interpolate(conditional(f"{block}.bn1", x).relu(), scale_factor=2))
            h = self.conv(f"{block}.conv2", conditional(f"{block}.bn2", h).relu())
            x = h + self.conv(f"{block}.conv_sc", F.interpolate(x, scale_factor=2))
        x = norm(x, self.state["output_layer.0.gain"], self.state["output_layer.0.bias"])
        return self.conv("output_layer.2", x.relu()).tanh()

    def score(self, x, labels):
        for index in range(4):
            block = f"blocks.{index}.0"
            h = self.conv(f"{block}.conv2", self.conv(f"{block}.conv1", x.relu() if index else x).relu())
            x = F.avg_pool2d(h + self.conv(f"{block}.conv_sc", x), 2) if index < 2 else h + x
            if index == 0:
                query, key, value = (self.conv(f"blocks.0.1.{name}", x) for name in ("theta", "phi", "g"))
                shares = (query.flatten(2).mT @ F.max_pool2d(key, 2).flatten(2)).softmax(2)
                attended = (F.max_pool2d(value, 2).flatten(2) @ shares.mT).view_as(value)
                x = x + self.state["blocks.0.1.gamma"] * self.conv("blocks.0.1.o", attended)
        features = x.relu().sum((2, 3))
        direction = self.normalised("linear") + self.normalised("embed")[labels]
        return (features * direction).sum(1) + self.state["linear.bias"]

    def update(self, optimizer, losses, ortho):
        total = sum(losses) / len(losses)
        for matrix in (weight.flatten(1) for weight in self.weights.values() if weight.ndim > 1):
            total = total + ortho / 2 * (matrix @ matrix.T * (1 - torch.eye(len(matrix)))).square().sum()
        gradients = torch.autograd.grad(total, [*self.weights.values()])
        for weight, gradient in zip(self.weights.values(), gradients, strict=True):
            weight.grad = gradient
        optimizer.step()
        return (sum(losses) / len(losses)).item()


def test_a_step_of_two_updates_of_D_and_one_of_G_equals_a_plain_computation():
    torch.manual_seed(0)
    G, D, average = Generator(CONFIG), Discriminator(CONFIG), Generator(CONFIG)
    G.card = ModelCard((0.5,) * 3, (0.5,) * 3)
    torch.nn.init.constant_(D.blocks[0][1].gamma, 0.5)
    batches = [(torch.randint(256, (4, 3, 32, 32), dtype=torch.uint8), torch.randint(3, (4,))) for _ in range(4)]
    plain_G, plain_D, start = Plain(G), Plain(D), Plain(G).weights
    # A large epsilon keeps Adam's step proportional to a small gradient, which would otherwise count by its sign.
    G_adam, D_adam = {"betas": (0.5, 0.9), "eps": 0.1}, {"betas": (0.25, 0.99), "eps": 0.1}

    def noise(count):
        return 0.5 * torch.randn(count, 6).double(), (3 * torch.rand(count)).long()

    def D_loss(pixels, labels):
        z, fake_labels = noise(4)
        images = torch.cat([plain_G.generate(z, fake_labels).detach(), pixels.double() / 127.5 - 1])
        fake, real = plain_D.score(images, torch.cat([fake_labels, labels])).chunk(2)
        return (1 + fake).clamp(min=0).mean() + (1 - real).clamp(min=0).mean()

    def G_loss(z, labels):
        return -plain_D.score(plain_G.generate(z, labels), labels).mean()

    torch.manual_seed(1)
    adam = torch.optim.Adam(plain_D.weights.values(), 0.02, **D_adam)
    for window in (batches[:2], batches[2:]):
        plain_D.update(adam, [D_loss(*batch) for batch in window], ortho=0.1)
    adam = torch.optim.Adam(plain_G.weights.values(), 0.01, **G_adam)
    expected = plain_G.update(adam, [G_loss(*noise(5)) for _ in range(3)], ortho=0.2)

    sizes = {"batch_size": 4, "num_D_steps": 2, "num_D_accumulations": 2, "num_G_accumulations": 3, "G_batch_size": 5}
    plan = make_gan_plan(BigGANOptions(**sizes, z_var=0.25, D_lr=0.02, G_lr=0.01, D_ortho=0.1, G_ortho=0.2), 16)
    optimizers = adamw([{"params": [*G.parameters()]}], **G_adam), adamw([{"params": [*D.parameters()]}], **D_adam)
    model, ema = GeneratorDiscriminator(G, D), WeightAverage(G, average, 0.75)
    torch.manual_seed(1)
    means = train_steps(gan_phases(model, optimizers, plan, ema), batches, "cpu", 0, Monitor())

    assert means["G_loss"] == pytest.approx(expected, rel=1e-4)
    averaged = {key: 0.75 * start[key] + 0.25 * weight for key, weight in plain_G.weights.items()}
    for network, weights in ((D, plain_D.weights), (G, plain_G.weights), (average, averaged)):
        assert_close(dict(network.named_parameters()), weights, rtol=0, atol=5e-5, check_dtype=False)


def trained_three_ways(photos):
    flags = "--G_attn 16 --D_attn 16 --G_lr 1e-2 --D_lr 1e-2 --adam_eps 1e-2"
    train("biggan", photos, "ddp", f"{flags} --max_steps 3")
    train("biggan", photos, "fsdp", f"{flags} --max_steps 2 --fsdp")
    return train("biggan", photos, "fsdp", f"{flags} --max_steps 3 --fsdp --resume auto")


def in_one_group(function, *arguments):
    """Lets several commands share one meeting of the ranks."""
    place, rank = os.environ["VISION_RECIPES_MEETING_PLACE"], int(os.environ["RANK"])
    torch.distributed.init_process_group("gloo", place, rank=rank, world_size=int(os.environ["WORLD_SIZE"]))
    return function(*arguments)


@pytest.mark.processes
def test_attention_trains_and_resumes_under_fsdp_as_under_ddp(photos):
    assert all(rank.value for rank in in_processes(in_one_group, trained_three_ways, photos, ranks=2))
    fsdp, ddp = checkpoint("fsdp"), checkpoint("ddp")
    assert ddp["G"]["blocks.1.1.gamma"].abs() > 1e-3 and ddp["D"]["blocks.0.1.gamma"].abs() > 1e-3
    for name in ("G", "G_ema", "D"):
        assert_close(fsdp[name], ddp[name], rtol=1e-3, atol=2e-4)
    for name in ("optimizer", "D_optimizer"):
        moments = [[state["exp_avg"] for state in saved[name]["state"].values()] for saved in (fsdp, ddp)]
        assert_close(*moments, rtol=1e-2, atol=2e-3)


def scored_three_ways(photos, dinov2, name):
    from evaluation.extractors import DINOv2

    extracted, forward = [], DINOv2.forward
    scoring = f"--extractor dinov2 --extractor_weights {dinov2}"
    flags = f"--eval --resume run/checkpoint-last.pth --accumulate_stats --num_standing_accumulations 2 {scoring}"
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("XDG_CACHE_HOME", str(dinov2 / name))
        patch.setattr(DINOv2, "forward", lambda self, batch: (extracted.extend(batch), forward(self, batch))[1])
        evaluated = train("biggan", photos, name, f"{flags} --num_inception_images 13")
        images = main("sample", f"--checkpoint run --num 7 --output {name}.npz")["images"]
        record = main("fid", f"--real {photos}/val --fake {name}.npz {scoring}")
    metrics = {key: evaluated[key] for key in ("variety", "pixel_distance", "dinov2_distance", "dinov2_kid")}
    return metrics | {"fid": record["dinov2_distance"]}, images, len(extracted)


@pytest.mark.processes
def test_two_ranks_share_sampling_and_scoring_and_get_the_metrics_of_one(photos, tmp_path):
    dinov2 = tmp_path / "dinov2"
    save_tiny_dinov2(dinov2, seed=0)
    train("biggan", photos, "run", "--max_steps 2")
    metrics, images, extracted = scored_three_ways(photos, dinov2, "one")
    ranks = [rank.value for rank in in_processes(in_one_group, scored_three_ways, photos, dinov2, "two", ranks=2)]
    for shared_metrics, shared_images, _ in ranks:
        assert shared_metrics == pytest.approx(metrics, rel=1e-3)
        assert np.abs(shared_images.astype(int) - images).max() <= 1
    assert extracted == 13 + 13 + 13 + 7 and [rank[2] for rank in ranks] == [7 + 7 + 7 + 4, 6 + 6 + 6 + 3]


@pytest.mark.xla
@pytest.mark.processes
def test_two_xla_replicas_get_the_metrics_of_one_eager_process(photos, tmp_path):
    train("biggan", photos, "run", "--max_steps 2")
    flags = "--eval --resume run/checkpoint-last.pth --accumulate_stats --num_standing_accumulations 1 "
    flags += f"--extractor dinov2 --extractor_weights {save_tiny_dinov2(tmp_path / 'd', 0)} --num_inception_images 12"
    replicas = in_processes(on_replicas, train, "biggan", photos, "two", f"{flags} --xla")[0].value
    shutil.rmtree(cache_folder())
    eager = train("biggan", photos, "one", flags)
    for metric in ("variety", "pixel_distance", "dinov2_distance"):
        assert replicas[metric] == pytest.approx(eager[metric], rel=2e-3)


def shares_with_a_failure():
    def failing(indices):
        if misc.get_rank() == 1:
            raise NotFinite("rank 1's images")

    with pytest.raises(NotFinite, match="rank 1's images"):
        shared_out(2, failing)
    return shared_out(1, np.ndarray.tolist), shared_out(5, np.ndarray.tolist)


@pytest.mark.processes
def test_a_failure_in_one_share_is_raised_on_every_rank_and_they_go_on_together():
    for rank in in_processes(in_one_group, shares_with_a_failure, ranks=2):
        assert rank.value == ([[0]], [[0, 1, 2], [3, 4]])
