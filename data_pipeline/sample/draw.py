"""Draws the built-in sample. From the repository's root, with Debian's `dataset-fashion-mnist` installed:

python -m data_pipeline.sample.draw /usr/share/datasets/fashion-mnist
"""

import sys

import numpy as np

from data_pipeline.opening import open_here
from data_pipeline.options import SourceOptions
from data_pipeline.purpose import Purpose
from data_pipeline.readers.named import SAMPLE
from data_pipeline.splits.selection import balanced_indices


def main(folder: str) -> None:
    whole = open_here(SourceOptions(dataset="fashion_mnist", data_path=folder), Purpose("classes"))
    arrays: dict = {"class_names": np.array(whole.class_names)}
    for split, images, count in (("train", whole.train, 10_000), ("test", whole.val, 2_000)):
        assert images is not None and images.labels is not None
        drawn = balanced_indices(images.labels, count, seed=0)
        arrays[f"{split}_images"] = np.stack([images.read(index).numpy() for index in drawn])
        arrays[f"{split}_labels"] = images.labels[drawn].astype(np.uint8)
    np.savez_compressed(SAMPLE, **arrays)


if __name__ == "__main__":
    main(sys.argv[1])
