"""Draws the built-in sample. From the repository's root, with Debian's `dataset-fashion-mnist` installed:

python -m data_pipeline.sample.draw /usr/share/datasets/fashion-mnist
"""

import sys

import numpy as np

from data_pipeline.sources import balanced_indices, open_source
from data_pipeline.sources.named import SAMPLE


def main(folder: str) -> None:
    whole = open_source("fashion_mnist", folder)
    arrays: dict = {"class_names": np.array(whole.class_names)}
    for split, images, count in (("train", whole.train, 10_000), ("test", whole.val, 2_000)):
        assert images is not None and images.labels is not None
        drawn = balanced_indices(images.labels, count, seed=0)
        arrays[f"{split}_images"] = np.stack([images.read(index).numpy() for index in drawn])
        arrays[f"{split}_labels"] = images.labels[drawn].astype(np.uint8)
    np.savez_compressed(SAMPLE, **arrays)


if __name__ == "__main__":
    main(sys.argv[1])
