"""What spares the host: decoding straight to an array, workers that last, and crops by the batch on a device."""

import io
import os
import subprocess
import sys
from dataclasses import dataclass

import numpy as np
import pytest
import torch
from PIL import Image
from stand_ins.pretend_cuda import pretend_cuda
from support import ROOT, assert_same_run, train

from data_pipeline import read_image, resampling, workers
from data_pipeline.decoding import photographs
from data_pipeline.decoding.images import UnreadableImage
from data_pipeline.draws import Draws
from data_pipeline.image_set import ImageSet
from data_pipeline.loading.loaders import TrainLoader
from data_pipeline.options import ReadingOptions
from data_pipeline.views import CentreView, ResizedCropView, ShiftView

on_the_stand_in = pytest.mark.skipif(torch.cuda.is_available(), reason="it must not share a process with a GPU")


def smooth(generator, height, width):
    coarse = generator.integers(40, 216, size=(5, 5, 3), dtype=np.uint8)
    return Image.fromarray(coarse).resize((width, height), Image.Resampling.BICUBIC)


def by_pillow(content):
    try:
        return np.atleast_3d(np.asarray(Image.open(io.BytesIO(content))))
    except Exception:
        return None


@pytest.mark.parametrize("seed", range(4))
def test_jpegs_have_pillows_pixels_and_damaged_ones_fail_where_they_fail_in_pillow(seed):
    generator, direct = np.random.default_rng(seed), 0
    for number in range(40):
        channels, file = 3 if number % 4 else 1, io.BytesIO()
        image = smooth(generator, *generator.integers(1, 70, 2).tolist()).convert("RGB" if channels == 3 else "L")
        quality, subsampling = int(generator.integers(5, 100)), int(generator.integers(3))
        image.save(file, "JPEG", quality=quality, subsampling=subsampling, progressive=number % 5 == 0)
        whole, direct = file.getvalue(), direct + (photographs.plain_jpeg(file, channels, None) is not None)
        cut = whole[: generator.integers(len(whole) // 2, len(whole) - 20)]
        for content in (whole, cut, cut + whole[-2:], cut + whole[-20:]):
            if (expected := by_pillow(content)) is None:
                with pytest.raises(UnreadableImage):
                    read_image(io.BytesIO(content), channels)
            else:
                assert np.array_equal(read_image(io.BytesIO(content), channels).permute(1, 2, 0), expected)
    assert direct == 32


@dataclass(frozen=True)
class WhoMadeIt:
    stage: int = 0

    def __call__(self, images, labels, draws):
        return os.getpid(), self.stage


def test_workers_last_until_the_view_changes_and_end_with_the_run():
    images, makers = ImageSet.from_tensor(torch.zeros(8, 1, 4, 4, dtype=torch.uint8)), []
    loader = TrainLoader(images, None, WhoMadeIt(), ReadingOptions(num_workers=1), batch_size=2)
    with workers.lasting_workers():
        for epoch, stage in enumerate((0, 0, 0, 1)):
            loader.set_epoch(epoch)
            loader.set_view(None, WhoMadeIt(stage))
            makers += {next(iter(loader))} if epoch == 1 else set(loader)  # a pass may be left half-way
    assert makers[0] == makers[1] == makers[2] and makers[3][1] == 1 and makers[0][0] not in (makers[3][0], os.getpid())
    for process, _ in makers:
        with pytest.raises(ProcessLookupError):
            os.kill(process, 0)


@pytest.mark.processes
def test_a_script_that_leaves_a_pass_unfinished_still_exits():
    script = "from data_pipeline.workers import in_order; left = in_order(range(9), range(9), 1); print(next(left))"
    assert subprocess.run([sys.executable, "-c", script], cwd=ROOT, capture_output=True, timeout=60).stdout == b"0\n"


def test_a_run_starts_its_workers_once(photos, monkeypatch):
    started, start = [], workers.Workers.__init__

    def counting(self, items, count, *more):
        started.extend([items] * count)
        start(self, items, count, *more)

    monkeypatch.setattr(workers.Workers, "__init__", counting)
    train("pretrain", photos, "plain", "--depth 1 --epochs 3 --probe_interval 1")
    train("pretrain", photos, "run", "--depth 1 --epochs 3 --probe_interval 1 --num_workers 1")
    assert len(started) == 5  # training, its mean, the held-out loss, and the probe's two sets
    assert_same_run("run", "plain")


VIEWS = [
    ResizedCropView((24, 16)),
    ShiftView((16, 16)),
    CentreView((16, 20), 0.875, "bilinear"),
    CentreView((20, 20), 1.3, rounding="transformers"),
    CentreView((9, 30), squash=True),
]


@on_the_stand_in
@pytest.mark.parametrize("view", VIEWS, ids=repr)
def test_a_device_crops_images_of_any_sizes_as_the_host_does_without_torchs_resize(view, monkeypatch):
    generator = np.random.default_rng(0)
    sizes = [*generator.integers(5, 90, (9, 2)).tolist(), [1200, 1500]]  # the last shrinks over 47 times
    images = [torch.from_numpy(np.array(smooth(generator, *size))).permute(2, 0, 1) for size in sizes]
    draws = Draws(0, 0, np.arange(10))
    cases = [(images, 2), ([image / 255 for image in images[:9]], 1e-4)]
    expected = [view.each(own, Draws(0, 0, draws.indices[: len(own)])) for own, _ in cases]
    monkeypatch.setattr(resampling, "_AT_ONCE", 30_000)
    monkeypatch.delattr(torch.nn.functional, "interpolate")
    for (own, tolerance), wanted in zip(cases, expected, strict=True):
        with pretend_cuda():
            moved = [image.to("cuda") for image in own]
            found = view.each(moved, Draws(0, 0, draws.indices[: len(own)])).cpu()
            alone = view(moved[0][None], Draws(0, 0, draws.indices[:1])).cpu()
        torch.testing.assert_close((found, alone), (wanted, wanted[:1]), rtol=0, atol=tolerance)


@on_the_stand_in
def test_ten_times_the_images_take_the_device_no_more_kernels():
    view, counts = ResizedCropView((8, 8)), []
    for count in (10, 100):
        with pretend_cuda() as device:
            images = [torch.zeros(3, 20 + number % 7, 30, dtype=torch.uint8).to("cuda") for number in range(count)]
            device.is_steady = True
            view.each(images, Draws(0, 0, np.arange(count)))
        counts.append(device.operators - count)  # each is flattened, which is a view
        assert not device.waits
    assert counts[0] == counts[1]
