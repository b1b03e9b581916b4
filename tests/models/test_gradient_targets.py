import numpy as np
import pytest
import torch
from skimage import feature
from skimage.measure import block_reduce

from models import hog as hog_module
from models.hog import draw_hog, hog
from models.texture import draw_texture, texture


@pytest.mark.parametrize(("channels", "size", "cell"), [(3, 4, 2), (1, 16, 8), (5, 7, 7), (2, 2, 1), (3, 1, 1)])
@pytest.mark.parametrize("levels", [3, 256])  # few levels make flat cells, and edges on the bins' borders
def test_hog_equals_scikit_images_in_every_channel_and_patch(channels, size, cell, levels):
    imgs = torch.randint(levels, (2, channels, 3 * size, 4 * size), generator=torch.Generator().manual_seed(0)) / 64
    cells = size // cell
    found = hog(imgs, size).view(2, 3, 4, cells, cells, channels, 6)
    for image in range(2):
        for channel in range(channels):
            plane = imgs[image, channel].double().numpy()
            expected = feature.hog(plane, 6, (cell, cell), (1, 1), block_norm="L2", feature_vector=False)
            by_patch = torch.tensor(expected).view(3, cells, 4, cells, 6).transpose(1, 2)
            torch.testing.assert_close(found[image, ..., channel, :], by_patch.float(), atol=1e-5, rtol=0)


def test_the_drawing_of_hog_runs_along_the_edges_and_is_dark_where_there_are_none():
    imgs = torch.zeros(1, 1, 32, 32)
    imgs[..., 4:] = 1  # an upright edge, in the first column of cells
    drawing = draw_hog(hog(imgs, 16), 16, (32, 32))[0].sum(dim=0)
    assert drawing[:, 8:].max() == 0
    assert drawing[:, :8].amax(dim=1).min() > 0
    assert drawing[:, 0].max() == 0


def test_texture_equals_the_eigenvalues_of_numpys_structure_tensors():
    imgs = torch.randn(1, 2, 16, 32, generator=torch.Generator().manual_seed(0))
    grey = imgs[0].mean(dim=0).numpy()
    found = texture(imgs, 16).view(2, 7, 3)  # patches, kinds, planes
    for index, plane in enumerate([grey, *(3 * (imgs[0].numpy() - grey))]):
        expected = [block_reduce(plane, 16, np.mean)]
        for scale in (1, 2, 4):
            down, right = (2 * each for each in np.gradient(block_reduce(plane, scale, np.mean)))
            down[[0, -1]], right[:, [0, -1]] = 0, 0
            tensors = [[block_reduce(a * b, 4, np.mean) for a in (down, right)] for b in (down, right)]
            low, high = np.linalg.eigvalsh(np.transpose(tensors, (2, 3, 0, 1))).transpose(2, 0, 1)
            energy = low + high + 1e-3
            for values in (np.log(energy) / 2 + 1, 6 * (high - low) / energy - 3):
                expected.append(block_reduce(values, 4 // scale, np.mean))
        np.testing.assert_allclose(found[..., index].T, np.concatenate(expected), atol=1e-4)


@pytest.mark.parametrize(("channels", "side", "size"), [(3, 32, 8), (1, 28, 4), (5, 21, 7), (1, 4, 1)])
def test_texture_turns_with_the_image_and_keeps_its_values(channels, side, size):
    imgs = torch.randn(2, channels, side, side, generator=torch.Generator().manual_seed(0))
    plain, turned = (texture(each, size).unflatten(1, (-1, side // size)) for each in (imgs, imgs.rot90(1, (2, 3))))
    torch.testing.assert_close(turned, plain.rot90(1, (1, 2)), atol=1e-4, rtol=0)


def test_the_drawing_of_texture_is_red_where_bright_green_where_rough_and_blue_where_streaked():
    imgs = torch.zeros(1, 1, 16, 48)
    imgs[..., :16] = 1
    imgs[..., 16:32] = 3 * torch.randn(16, 16, generator=torch.Generator().manual_seed(0))
    imgs[..., 32:] = torch.arange(16.0)[:, None] / 16 - 0.5
    imgs = torch.cat(imgs.chunk(3, dim=3))
    assert draw_texture(texture(imgs, 16), 16, (16, 16)).mean(dim=(2, 3)).argmax(dim=0).tolist() == [0, 1, 2]


def test_an_accelerators_way_to_hog_gives_the_cpus_histograms(monkeypatch):
    images = torch.randint(4, (2, 3, 16, 24), generator=torch.Generator().manual_seed(0)).float()
    expected = hog(images, 8)
    monkeypatch.setattr(hog_module, "_scattered", hog_module._masked)
    torch.testing.assert_close(hog(images, 8), expected)
