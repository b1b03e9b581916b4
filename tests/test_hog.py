import pytest
import torch
from skimage import feature

from models.hog import draw_hog, hog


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
