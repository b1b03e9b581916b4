"""Masks as labelling tools export them: COCO's JSON, as from CVAT and Roboflow, and LabelMe's file for each image."""

import json
import re
from collections import Counter, defaultdict
from dataclasses import dataclass, field, replace
from functools import cache
from pathlib import Path
from typing import Any

import pyarrow as pa

from data_pipeline import arrow
from data_pipeline.labels.values import class_name
from data_pipeline.manifest import LabelInfo, Listing, Manifest
from data_pipeline.names import split_mentioned
from data_pipeline.purpose import Account, as_flags
from data_pipeline.readers.inventory import Inventory, absolute_folder
from data_pipeline.readers.join import Asker, Finder
from data_pipeline.readers.table_search import all_images
from data_pipeline.readers.tables import with_splits_of_folders
from data_pipeline.segmentation.shapes import IGNORED, circle, is_background, packed
from data_pipeline.stores.encoded import FileStore
from util.errors import UsageError
from util.text import decode

_HAS_SHAPES = re.compile(rb'"(shapes"\s*:\s*\[|segmentation"\s*:\s*(\{|\[\s*[\[\d]))')
_WITHOUT_AREA = ("point", "points", "line", "linestrip")


@dataclass(frozen=True)
class _Annotated:
    entry: str  # the image, as the file names it
    size: tuple[int, int]
    shapes: list[tuple[str, Any]]


@dataclass
class _File:
    path: Path
    images: list[_Annotated]
    classes: list[str]
    is_for_one_image: bool = False
    skipped: Counter[str] = field(default_factory=Counter)


def holds_shapes(file: Path) -> bool:
    return _HAS_SHAPES.search(file.read_bytes().replace(b"\0", b"")) is not None  # UTF-16 has zeros between letters


def list_annotations(files: list[Path], inventory: Inventory, account: Account) -> Listing:
    read, root = list(map(_read, files)), absolute_folder(inventory.root)
    rows: dict[str, tuple[_File, _Annotated]] = {}
    for (file, image), path in zip(_all(read), _image_files(read, inventory), strict=True):
        if (first := rows.setdefault(path, (file, image)))[1] is not image:
            advice = as_flags(masks=first[0].path.relative_to(inventory.root).as_posix())
            raise UsageError(
                f"{first[0].path} and {file.path} both annotate {path}: keep one, or choose as in {advice}"
                if first[0] is not file
                else f"{file.path} lists {path} twice: remove one of the two"
            )
    rows = dict(sorted(rows.items()))
    names = arrow.paths(path.removeprefix(root) for path in rows)
    manifest = Manifest.of(FileStore(str(inventory.root), names), names).with_columns(
        mask=arrow.paths(str(file.path) for file, _ in rows.values()),
        shapes=pa.array((packed(image.size, image.shapes) for _, image in rows.values()), pa.large_binary()),
    )
    splits = [None if file.is_for_one_image else _split(file.path, inventory) for file, _ in rows.values()]
    if None in splits:
        folders = arrow.around_last("/", arrow.paths(rows), 0).dictionary_encode()
        manifest = with_splits_of_folders(manifest, folders, inventory.root)
    else:
        manifest = manifest.with_columns(split=arrow.texts(splits))
    inventory.use_paths(arrow.paths(rows))
    inventory.use_files(files)
    account.unused += sum((file.skipped for file in read), Counter[str]())
    if blank := sum(not image.shapes for _, image in rows.values()):
        account.note(f"{blank:,} listed image(s) have no shape, and so count as all background")
    classes = list(dict.fromkeys(name for file in read for name in file.classes))
    classes = sorted(classes) if read[0].is_for_one_image else classes
    labels = LabelInfo(source=str(files[0]), classes=tuple(classes))
    return Listing(replace(manifest, labels=labels), str(inventory.root), folder=inventory.root)


def _all(files: list[_File]) -> list[tuple[_File, _Annotated]]:
    return [(file, image) for file in files for image in file.images]


def _split(file: Path, inventory: Inventory) -> str | None:
    return split_mentioned(file.relative_to(inventory.root).as_posix())


def _image_files(files: list[_File], inventory: Inventory) -> list[str]:
    """By the one join. A file of LabelMe's that names its image on another machine goes by its own name."""
    finder, annotated = Finder(cache(lambda: all_images(inventory)), only_those=True), _all(files)
    askers, paths = defaultdict[Asker, list[int]](list), [""] * len(annotated)
    for place, (file, _) in enumerate(annotated):
        stem = "" if file.is_for_one_image else file.path.stem
        askers[Asker(file.path.parent, stem, None if file.is_for_one_image else _split(file.path, inventory))].append(
            place
        )
    for asker, places in askers.items():
        for by_own_name in (False, True):
            places = [place for place in places if not paths[place]]
            pairs = [annotated[place] for place in places]
            entries = (
                file.path.stem if by_own_name and file.is_for_one_image else image.entry for file, image in pairs
            )
            found = finder.find(arrow.paths(entries), asker)
            columns = (arrow.path_list(found[name].combine_chunks()) for name in ("path", "rival"))
            for place, (file, image), path, rival in zip(places, pairs, *columns, strict=True):
                if path != rival:
                    raise UsageError(f'{file.path}: "{image.entry}" could be {path} or {rival}. Move or rename one')
                if by_own_name and not path:
                    raise UsageError(f'{file.path} annotates "{image.entry}", and {inventory.root} has no such image')
                paths[place] = path
    return paths


def _read(file: Path) -> _File:
    try:
        content = json.loads(decode(file.read_bytes(), file))
        found = _of_labelme(file, content) if "shapes" in content else _of_coco(file, content)
    except UsageError:
        raise
    except (ValueError, TypeError, KeyError, IndexError, AttributeError, OverflowError, RecursionError) as error:
        cause = f"it lacks {error}" if isinstance(error, KeyError) else error
        raise UsageError(f"{file} is not whole JSON of COCO's or LabelMe's kind ({cause}): export it again") from None
    if not found.images:
        raise UsageError(f"{file} lists no image: export it again, or remove it")
    found.classes = [name for name in found.classes if name != IGNORED and not is_background(name)]
    return found


def _size(height: Any, width: Any) -> tuple[int, int]:
    if min(int(height), int(width)) < 1:
        raise ValueError(f"an image is said to be {height} by {width} pixels")
    return int(height), int(width)


def _of_coco(file: Path, content: dict[str, Any]) -> _File:
    """A crowd is its class like any other: CVAT marks all that is painted with a brush as one."""
    names = {each["id"]: class_name(str(each["name"])) for each in content["categories"]}
    images = {
        each["id"]: _Annotated(str(each["file_name"]), _size(each["height"], each["width"]), [])
        for each in content["images"]
    }
    if len(images) < len(content["images"]) or len(names) < len(content["categories"]):
        raise ValueError("two images or two categories have one id")
    for each in content["annotations"]:
        if each["image_id"] not in images or each["category_id"] not in names:
            raise ValueError(f"annotation {each.get('id')} is of an image or a category that is not listed")
        if not (shape := each.get("segmentation")):
            raise UsageError(
                f"{file}: annotation {each.get('id')} of {images[each['image_id']].entry} has only a box, and its "
                "object would count as background. Draw its outline, or remove it"
            )
        is_one_polygon = isinstance(shape, list) and not isinstance(shape[0], list)
        images[each["image_id"]].shapes.append((names[each["category_id"]], [shape] if is_one_polygon else shape))
    used = {name for image in images.values() for name, _ in image.shapes}
    groups = {
        class_name(str(each.get("supercategory")))
        for each in content["categories"]
        if each.get("supercategory") != each["name"]
    }
    classes = [names[number] for number in sorted(names) if names[number] in used or names[number] not in groups]
    return _File(file, list(images.values()), classes)  # Roboflow lists the project's name as a category


def _of_labelme(file: Path, content: dict[str, Any]) -> _File:
    image = _Annotated(str(content["imagePath"]), _size(content["imageHeight"], content["imageWidth"]), [])
    found = _File(file, [image], [], is_for_one_image=True)
    for each in content["shapes"]:
        kind, points = each.get("shape_type") or "polygon", each["points"]
        shape: Any
        if kind in _WITHOUT_AREA:
            found.skipped["points and lines, which have no area"] += 1
            continue
        if kind == "mask":
            shape = {"png": each["mask"], "corner": points[0]}
        elif kind == "circle":
            shape = [circle(*points)]
        elif kind == "rectangle" and len(points) == 2:
            (left, top), (right, bottom) = points
            shape = [[left, top, right, top, right, bottom, left, bottom]]
        elif kind in ("polygon", "rectangle", "oriented_rectangle", "rotation"):
            shape = [[value for x, y in points for value in (x, y)]]
        else:
            raise ValueError(f'it has a shape of the unknown kind "{kind}"')
        image.shapes.append((class_name(str(each["label"])), shape))
    found.classes = [name for name, _ in image.shapes]
    return found
