"""Data sets, image reading, samplers and augmentation."""

from .images import read_image

__all__ = ["read_image"]
