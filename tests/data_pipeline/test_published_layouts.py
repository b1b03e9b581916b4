"""Data laid out as well-known sets are. Each is read with no pattern, through `api.check_data`."""

from pathlib import Path

import numpy as np
import pytest
import tifffile
from layouts import checked, put, put_masks, rows_of, write
from PIL import Image

from vision_recipes import api


def celeba():
    put("in", "img_align_celeba/000001.jpg", "img_align_celeba/000002.jpg")
    write("in/list_eval_partition.txt", "000002.jpg 1", "000001.jpg 0")
    write("in/list_attr_celeba.txt", "2", "5_o_Clock_Shadow Hat ", "000001.jpg -1  1", "000002.jpg  1  1")
    rows = [("img_align_celeba/000001.jpg", "-1", "1", "train"), ("img_align_celeba/000002.jpg", "1", "1", "val")]
    return {"task": "multilabel"}, rows, 2


def nih_chest_x_ray():
    put("in", "images_001/images/1_0.png", "images_001/images/2_0.png", "images_002/images/3_0.png")
    header = "Image Index,Finding Labels,Patient ID,OriginalImage[Width,Height],"
    write(
        "in/Data_Entry_2017.csv", header, "1_0.png,Mass|Nodule,1,9,9,", "2_0.png,Mass,2,9,9,", "3_0.png,Nodule,3,9,9,"
    )
    write("in/BBox_List_2017.csv", "Image Index,Finding Label,Bbox [x,y,w,h]", "1_0.png,Mass,1,2,3,4")
    write("in/train_val_list.txt", "1_0.png", "2_0.png")
    write("in/test_list.txt", "3_0.png")
    rows = [("images_001/images/1_0.png", "Mass|Nodule", "train", "1")]
    rows += [("images_001/images/2_0.png", "Mass", "train", "2"), ("images_002/images/3_0.png", "Nodule", "test", "3")]
    return {"task": "multilabel", "label_column": "Finding Labels"}, rows, 3


def chexpert():
    paths = ["train/p1/s1/view1.jpg", "train/p2/s1/view1.jpg", "valid/p3/s1/view1.jpg"]
    put("in", *paths)
    lines = [
        f"CheXpert-v1.0/{path},Male,{cells}" for path, cells in zip(paths, ["1.0,", ",1.0", "0.0,1.0"], strict=True)
    ]
    write("in/train.csv", "Path,Sex,Edema,Effusion", *lines[:2])
    write("in/valid.csv", "Path,Sex,Edema,Effusion", lines[2])
    rows = [(paths[0], "1.0", "0", "train"), (paths[1], "0", "1.0", "train"), (paths[2], "0.0", "1.0", "val")]
    return {"task": "multilabel", "label_column": "Edema,Effusion", "blank": "negative"}, rows, 2


def kaggle():
    put("in", "train_images/a1.png", "train_images/b2.png", "train_images/c3.png", "test_images/d4.png")
    write("in/train.csv", "id_code,diagnosis", "b2,1", "a1,0")
    write("in/sampleSubmission.csv", "id_code,diagnosis", "d4,0")
    return {}, [("train_images/b2.png", "1", "train"), ("train_images/a1.png", "0", "train")], 1


def ham10000():
    put("in", "part_1/ISIC_1.jpg", "part_1/ISIC_2.jpg", "part_2/ISIC_3.jpg")
    write("in/metadata.csv", "lesion_id,image_id,dx", "H1,ISIC_3,nv", "H1,ISIC_1,nv", "H2,ISIC_2,mel")
    rows = [("part_2/ISIC_3.jpg", "nv", "train", "H1"), ("part_1/ISIC_1.jpg", "nv", "train", "H1")]
    return {"group_column": "lesion_id"}, [*rows, ("part_1/ISIC_2.jpg", "mel", "train", "H2")], 1


def isic_one_hot():
    put("in", "Input/ISIC_1.jpg", "Input/ISIC_2.jpg")
    write("in/GroundTruth.csv", "image,MEL,NV", "ISIC_1,0.0,1.0", "ISIC_2,1.0,0.0")
    return {}, [("Input/ISIC_1.jpg", "0.0", "1.0", "train"), ("Input/ISIC_2.jpg", "1.0", "0.0", "train")], 1


def food101():
    put("in", "images/pie/1.jpg", "images/pie/2.jpg", "images/soup/3.jpg", "images/soup/4.jpg")
    write("in/meta/train.txt", "pie/1", "soup/3")
    write("in/meta/test.txt", "pie/2", "soup/4")
    write("in/meta/classes.txt", "pie", "soup")
    rows = [("images/pie/1.jpg", "pie", "train"), ("images/soup/3.jpg", "soup", "train")]
    rows += [("images/pie/2.jpg", "pie", "test"), ("images/soup/4.jpg", "soup", "test")]
    return {"table": "meta/{split}.txt"}, rows, 2


def tiny_imagenet():
    put("in", "train/n1/images/a.jpg", "train/n2/images/b.jpg", "val/images/c.jpg", "test/images/d.jpg")
    write("in/train/n1/n1_boxes.txt", "a.jpg\t0\t1\t2\t3")
    write("in/val/val_annotations.txt", "c.jpg\tn2\t0\t1\t2\t3")
    write("in/wnids.txt", "n1", "n2")
    rows = [("train/n1/images/a.jpg", "n1", "train"), ("train/n2/images/b.jpg", "n2", "train")]
    return {}, [*rows, ("val/images/c.jpg", "n2", "val")], 1


def pascal_voc():
    put("in/VOC2012/JPEGImages", "1.jpg", "2.jpg", "3.jpg", "no_mask.jpg")
    put_masks("in/VOC2012", *(f"Segmentation{kind}/{n}.png" for kind in ("Class", "Object") for n in "123"))
    for task, lists in {"Segmentation": ("31", "2", "123"), "Main": ("12", "3", "123")}.items():
        for split, stems in zip(("train", "val", "trainval"), lists, strict=True):
            write(f"in/VOC2012/ImageSets/{task}/{split}.txt", *stems)
    splits = {"3": "train", "1": "train", "2": "val"}
    return {}, [(f"VOC2012/JPEGImages/{n}.jpg", f"VOC2012/SegmentationClass/{n}.png", splits[n]) for n in splits], 2


def cityscapes():
    rows = []
    for split, stem in (("train", "ulm/ulm_1"), ("val", "bonn/bonn_2"), ("test", "kiel/kiel_3")):
        put("in", image := f"leftImg8bit/{split}/{stem}_leftImg8bit.png")
        kinds = ("color", "instanceIds", "labelIds", "labelTrainIds")
        put_masks("in", *(masks := [f"gtFine/{split}/{stem}_gtFine_{kind}.png" for kind in kinds]))
        rows.append((image, masks[-1], split))
    return {}, rows[:2], 0


def roboflow():
    for split in ("train", "valid"):
        put(f"in/{split}", "a_jpg.rf.01.jpg")
        put_masks(f"in/{split}", "a_jpg.rf.01_mask.png")
        write(f"in/{split}/_classes.csv", "Pixel Value, Class", "0, background", "1, leaf", "2, stem")
    names = {"train": "train/a_jpg.rf.01", "val": "valid/a_jpg.rf.01"}
    return {}, [(f"{stem}.jpg", f"{stem}_mask.png", split) for split, stem in names.items()], 2


def ade20k():
    put("in/images", "training/a.jpg", "validation/b.jpg")
    put_masks("in/annotations", "training/a.png", "validation/b.png")
    write("in/classes.txt", "wall", "sky", "tree")
    names = {"train": "training/a", "val": "validation/b"}
    return {}, [(f"images/{stem}.jpg", f"annotations/{stem}.png", split) for split, stem in names.items()], 1


def deepglobe():
    put("in/train", "1_sat.jpg", "2_sat.jpg")
    put_masks("in/train", "1_mask.png", "2_mask.png")
    return {}, [(f"train/{n}_sat.jpg", f"train/{n}_mask.png", "train") for n in "12"], 0


def camvid():
    put("in", "train/1.png", "val/2.png")
    put_masks("in", "trainannot/1.png", "valannot/2.png")
    return {}, [("train/1.png", "trainannot/1.png", "train"), ("val/2.png", "valannot/2.png", "val")], 0


def typed_on_another_disk():
    put("in/Images", "A1.JPG", "e\u0301.png")
    write("in/labels.csv", "file,label", "images\\a1.jpg,a", "\u00c9.png,b")
    write("in/folds.csv", "file,split", "A1,train", "e\u0301,train")
    return {}, [("Images/A1.JPG", "a", "train"), ("Images/e\u0301.png", "b", "train")], 2


# Each gives its options, the manifest's rows, and how many tables and lists of classes it uses.
SETS = [
    *(celeba, nih_chest_x_ray, chexpert, kaggle, ham10000, isic_one_hot, food101, tiny_imagenet),
    *(pascal_voc, cityscapes, roboflow, ade20k, deepglobe, camvid, typed_on_another_disk),
]
each_set = pytest.mark.parametrize("make", SETS, ids=lambda make: make.__name__)


@each_set
def test_each_image_gets_its_labels_and_its_split(make):
    options, rows, _ = make()
    assert rows_of(**options) == rows


@each_set
def test_the_flags_that_are_shown_read_the_data_the_same_way(make):
    options, rows, _ = make()
    shown = api.check_data("in", **options)["read_as"]
    assert shown and rows_of(**options | shown) == rows


@each_set
def test_each_file_is_used_or_counted(make):
    options, rows, tables = make()
    used = {cell for row in rows for cell in row if Path("in", cell).is_file()}
    unused = api.check_data("in", **options)["unused"]
    assert len(used) + tables + sum(unused.values()) == sum(file.is_file() for file in Path("in").rglob("*")), unused


@each_set
def test_the_manifest_reads_back_the_same(make):
    options, _, _ = make()
    found, rows = checked(**options)
    Path("listed.csv").rename("first.csv")
    again, same_rows = checked("first.csv", task=options.get("task"))
    assert same_rows == rows and all(again[key] == found[key] for key in ("splits", "pixel_shares"))


def test_bands_are_stacked_in_the_order_of_their_numbers_at_the_largest_size():
    for patch in range(3):
        Path(f"in/p{patch}").mkdir(parents=True)
        for band, side in ((10, 2), (2, 8), (1, 4)):
            tifffile.imwrite(f"in/p{patch}/p{patch}_B{band}.tif", np.full((side, side), band, np.float32))
    found, _ = checked(images="{id}/*_{band}.tif")
    assert found["splits"]["train"].items() >= {"images": 3, "mean": [1, 2, 10], "sizes": {"8×8": 3}}.items()
    assert api.check_data("listed.csv")["splits"] == found["splits"]
    Path("in/p1/p1_B2.tif").unlink()
    with pytest.raises(api.UsageError, match=r"p1.* lacks the band\(s\) B2"):
        api.check_data("in", images="{id}/*_{band}.tif")


def test_black_and_white_jpeg_masks_are_two_classes():
    put("in/images", "1.png")
    Path("in/masks").mkdir()
    Image.fromarray(np.uint8([[255, 0, 0, 0]] * 4)).save("in/masks/1.jpg", quality=60)
    assert api.check_data("in")["pixel_shares"]["train"]["classes"] == {"0": 75, "1": 25}


def test_ignoring_a_land_cover_code_keeps_the_first_class():
    put("in/images", "1.png")
    put_masks("in/masks", "1.png", values=(0, 10, 20, 20))
    write("in/classes.txt", "trees 10 10 10", "shrubs 20 20 20")
    shares = api.check_data("in", ignore_index=0)["pixel_shares"]["train"]
    assert shares == {"classes": {"trees": 25, "shrubs": 50}, "unlabelled": 25}
