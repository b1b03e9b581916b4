"""Data sets, image reading, samplers and augmentation."""

from .decoding.images import UnreadableImage, read_image

__all__ = ["UnreadableImage", "read_image"]
