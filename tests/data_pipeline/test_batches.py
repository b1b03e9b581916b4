"""Augmentation and loaders."""

import numpy as np
import pytest
import torch
from PIL import Image
from scipy import stats
from torchvision import transforms

from data_pipeline.augmentation.colour import ColourView
from data_pipeline.augmentation.mixing import Mixer, MixingOptions
from data_pipeline.draws import Draws
from data_pipeline.image_set import ImageSet
from data_pipeline.loading.batches import images_and_labels
from data_pipeline.loading.loaders import EvalLoader, TrainLoader
from data_pipeline.options import ReadingOptions
from data_pipeline.views import CentreView, ResizedCropView, ShiftView
from util.errors import UsageError


def smooth(count, channels, height, width):
    coarse = torch.rand(count, channels, 5, 5, generator=torch.Generator().manual_seed(0))
    return (torch.nn.functional.interpolate(coarse, (height, width), mode="bilinear") * 255).byte()


def pil(image):
    return Image.fromarray(image.permute(1, 2, 0).numpy())


def draws(count, epoch=0):
    return Draws(0, epoch, np.arange(count))


def test_draws_are_uniform_and_independent_of_their_batch():
    values = draws(4000).uniform("x", 2)
    assert stats.kstest(values.flatten(), "uniform").pvalue > 0.01
    assert torch.equal(Draws(0, 0, np.array([7, 3])).uniform("x", 2), values[[7, 3]])
    for other in (
        values[:, 1],
        draws(4000, 1).uniform("x")[:, 0],
        draws(4000).uniform("y")[:, 0],
        values[:, 0].roll(1),
    ):
        assert abs(np.corrcoef(values[:, 0], other)[0, 1]) < 0.05


@pytest.mark.parametrize(
    ("count", "source", "size"), [(16, (28, 28), (32, 32)), (16, (64, 40), (16, 24)), (1, (200, 300), (64, 64))]
)
@pytest.mark.parametrize("byol", [False, True])
def test_crops_have_pillows_pixels(count, source, size, byol):
    images, view = smooth(count, 3, *source), ResizedCropView(size, byol=byol)
    found, mirrored = view(images, draws(count)), draws(count).uniform("flip")[:, 0] < 0.5
    for index, (top, left, height, width) in enumerate(torch.stack(view.boxes(*source, draws(count)), 1).tolist()):
        assert top + height <= source[0] and left + width <= source[1]
        crop = (
            pil(images[index])
            .crop((left, top, left + width, top + height))
            .resize(size[::-1], Image.Resampling.BICUBIC)
        )
        expected = torch.tensor(np.array(crop)).permute(2, 0, 1).int()
        assert (found[index] - (expected.flip(2) if mirrored[index] else expected)).abs().max() <= 2


@pytest.mark.parametrize("source", [(240, 320), (40, 400)])
def test_boxes_are_distributed_as_torchvisions(source):
    torch.manual_seed(0)
    ours = torch.stack(ResizedCropView((32, 32)).boxes(*source, draws(1000)), 1)
    image = torch.zeros(1, *source)
    theirs = torch.tensor(
        [transforms.RandomResizedCrop.get_params(image, (0.2, 1), (3 / 4, 4 / 3)) for _ in range(1000)]
    )
    assert (ours.float().mean(0) - theirs.float().mean(0)).abs().max() < 5
    assert (ours.float().std(0) - theirs.float().std(0)).abs().max() < 5


@pytest.mark.parametrize("source", [(240, 321), (375, 200), (256, 256)])
def test_evaluation_has_exactly_torchvisions_pixels(source):
    image = smooth(1, 3, *source)
    resize = transforms.Resize(256, transforms.InterpolationMode.BICUBIC)
    expected = transforms.PILToTensor()(transforms.CenterCrop(224)(resize(pil(image[0]))))
    assert torch.equal(CentreView((224, 224), 224 / 256)(image)[0], expected)


def test_shifts_cover_every_window_of_the_padded_image():
    image = smooth(1, 3, 8, 8)
    padded = transforms.Pad(1)(image[0])
    expected = {padded[:, y : y + 8, x : x + 8].numpy().tobytes() for y in range(3) for x in range(3)}
    found = ShiftView((8, 8), shift=1, flip="none")(image.expand(200, -1, -1, -1), draws(200))
    assert {crop.numpy().tobytes() for crop in found} == expected


def test_alternating_flips_show_both_sides_in_any_two_epochs():
    images, view = smooth(20, 1, 8, 8), ShiftView((8, 8), shift=0, flip="alternating")
    assert torch.equal(view(images, draws(20, 3)), view(images, draws(20, 4)).flip(3))
    assert not torch.equal(view(images, draws(20, 3)), images) and not torch.equal(view(images, draws(20, 4)), images)


@pytest.mark.parametrize(("policy", "jitter"), [("rand-m9-mstd0.5-inc1", None), ("original", None), (None, 0.4)])
def test_colour_augmentation_moves_all_channels_together(policy, jitter):
    images = smooth(30, 1, 16, 16).expand(-1, 5, -1, -1)
    found = ColourView((16, 16), CentreView((16, 16)), policy, jitter, (0.5,) * 5)(images, draws(30))
    assert torch.equal(found, found[:, :1].expand_as(found)) and not torch.equal(found, images)


def test_an_unknown_policy_is_refused_at_once():
    with pytest.raises(UsageError, match="--aa"):
        ColourView((8, 8), CentreView((8, 8)), "random", None, (0.5,))


@pytest.mark.parametrize("mode", ["batch", "pair", "elem"])
@pytest.mark.parametrize("kind", [{"mixup": 0.8}, {"cutmix": 1.0}, {"cutmix_minmax": (0.2, 0.8)}])
def test_mixed_targets_are_the_shares_of_the_pixels(kind, mode):
    mixer, labels = Mixer(MixingOptions(**kind, mixup_mode=mode, reprob=0, smoothing=0), (12, 20)), torch.arange(6)
    images = torch.eye(6)[:, :, None, None].expand(-1, -1, 12, 20)  # an image's class is its one lit channel
    mixed, targets = mixer.apply(images, labels, mixer.draw(draws(6)), 6)
    torch.testing.assert_close(mixed.mean(dim=(2, 3)), targets)
    own = targets.diagonal()
    assert (len(own.unique()) == 1, torch.equal(own, own.flip(0))) == (mode == "batch", mode != "elem")


def test_smoothing_is_pytorchs():
    logits, labels = torch.randn(4, 5), torch.tensor([0, 4, 2, 2])
    _, targets = Mixer(MixingOptions(smoothing=0.2), (1, 1)).apply(logits, labels, {}, 5)
    cross_entropy = torch.nn.functional.cross_entropy
    torch.testing.assert_close(cross_entropy(logits, targets), cross_entropy(logits, labels, label_smoothing=0.2))


def test_erasing_covers_as_much_as_timms():
    from timm.data.random_erasing import RandomErasing

    ones, mixer = torch.ones(3000, 1, 32, 32), Mixer(MixingOptions(remode="const"), (32, 32))
    ours, _ = mixer.apply(ones, torch.zeros(3000).long(), mixer.draw(draws(3000)), 2)
    theirs = RandomErasing(0.25, mode="const", device="cpu")(ones.clone())
    assert ours.mean().item() == pytest.approx(theirs.mean().item(), abs=0.012) and ours.mean() < 0.97


def epoch_of(epoch, batch_size, batches_per_step=1, workers=0, first_step=0):
    images = ImageSet.from_tensor(smooth(22, 3, 16, 16), np.arange(22), "x")
    view = ColourView((8, 8), ResizedCropView((8, 8)), "rand-m9", None, (0.5,) * 3)
    options = ReadingOptions(num_workers=workers)
    loader = TrainLoader(
        images, view, images_and_labels, options, batch_size=batch_size, batches_per_step=batches_per_step
    )
    assert isinstance(loader.sampler, torch.utils.data.DistributedSampler)
    loader.set_epoch(epoch, first_step)
    return [torch.cat(parts) for parts in zip(*loader, strict=True)]


def test_an_epoch_holds_every_image_and_the_next_is_reshuffled():
    first, second = epoch_of(0, 8)[1], epoch_of(1, 8)[1]
    assert sorted(first[:22].tolist()) == list(range(22)) and len(first) == 24
    assert not torch.equal(first, second)


def test_samples_do_not_depend_on_batch_size_workers_or_resuming():
    whole = epoch_of(3, 8)
    torch.testing.assert_close(epoch_of(3, 2, batches_per_step=4, workers=1), whole, rtol=0, atol=0)
    torch.testing.assert_close(epoch_of(3, 8, first_step=1), [part[8:] for part in whole], rtol=0, atol=0)


def test_evaluation_pads_its_last_batch_and_marks_the_padding():
    images = ImageSet.from_tensor(smooth(5, 1, 4, 4), None, "x")
    batches = list(EvalLoader(images, None, ReadingOptions(), batch_size=3))
    assert [indices.tolist() for _, indices in batches] == [[0, 1, 2], [3, 4, -1]]
