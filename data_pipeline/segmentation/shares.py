"""What `check-data` says of masks."""

from typing import Any

from data_pipeline.image_set import Splits
from data_pipeline.sources.labels import printable


def class_shares(splits: Splits) -> dict[str, Any]:
    """For each split, the percentage of its pixels that each class has, and that is unlabelled."""
    assert splits.masks is not None
    shares = {}
    for split, images in (("train", splits.train), ("val", splits.val)):
        if images is not None:
            pixels = splits.masks.pixels(images.labels)
            *classes, unlabelled = (100 * pixels / max(1, pixels.sum())).tolist()
            shares[split] = {"classes": dict(zip(splits.class_names, classes, strict=True)), "unlabelled": unlabelled}
    return shares


def share_table(shares: dict[str, Any], most: int) -> list[str]:
    names = list(shares["train"]["classes"])
    rows = {
        f"{n} {printable(name)}": [each["classes"][name] for each in shares.values()] for n, name in enumerate(names)
    }
    rows = dict(list(rows.items())[:most]) | {"unlabelled": [each["unlabelled"] for each in shares.values()]}
    heading = f"{len(names):,} classes, by pixels"
    width = max(len(heading), *map(len, rows)) + 2
    lines = [f"  {name}".ljust(width) + "".join(f"{share:>9.2f}%" for share in row) for name, row in rows.items()]
    if len(names) > most:
        lines.insert(-1, f"  and {len(names) - most:,} more")
    return [heading.ljust(width) + "".join(f"{split:>10}" for split in shares), *lines]
