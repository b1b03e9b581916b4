"""Users' own images, through the recipes."""

import shutil
import tarfile
from pathlib import Path

import numpy as np
import pytest
from PIL import Image
from support import assert_same_run, checkpoint, in_processes, main, train, write_photos

from models import ModelError
from util import misc
from util.errors import UsageError

LARGE = (70, 90)  # read file by file, where smaller images are held in memory


def test_a_class_missing_from_val_keeps_the_others_labels_and_litter_changes_nothing(photos, capsys):
    shutil.copytree(photos, "clean")
    shutil.rmtree("clean/val/green")
    shutil.copytree("clean", "upper/messy")
    write_photos(Path("upper/messy/train"), {".ipynb_checkpoints": 2, "__MACOSX": 1, "empty": 0})
    Path("upper/messy/train/red/._000.png").write_bytes(b"x")
    Path("upper/messy/val").rename("upper/messy/Validation")
    results = train("cifar", "clean", "a", "--epochs 4")
    train("cifar", "upper", "b", "--epochs 4")
    assert results["per_class"]["red"]["recall"] == 100 and results["per_class"]["green"]["n"] == 0
    assert capsys.readouterr().out.count("__MACOSX") == 1
    assert_same_run("a", "b")


@pytest.mark.parametrize(("recipe", "flags"), [("cifar", "--eval"), ("cifar", ""), ("biggan", "")])
def test_other_classes_than_the_checkpoints_are_refused_by_name(recipe, flags, photos):
    train(recipe, photos, "run", "--max_steps 1")
    write_photos(Path("other"), {"blue": 5, "greens": 5, "red": 5})
    with pytest.raises(UsageError, match=r'"greens", which it lacks. Did you mean "green"'):
        train(recipe, "other", "run", f"--resume run {flags}")


def test_a_classifier_refuses_unlabelled_images(photos):
    with pytest.raises(UsageError, match="two classes or more"):
        train("finetune", photos / "train/red", "run")


@pytest.mark.parametrize("size", [(16, 16), LARGE])
def test_broken_files_are_named_tolerated_up_to_a_share_and_left_out_of_scores(size, capsys):
    write_photos(Path("data/train"), {"red": 12, "blue": 12}, size, suffix="jpg")
    write_photos(Path("data/val"), {"red": 3, "blue": 3}, size, seed=1, suffix="jpg")
    broken = Path("data/train/red/003.jpg")
    broken.write_bytes(broken.read_bytes()[:-30])
    Path("data/val/blue/001.jpg").write_bytes(b"")
    results = train("finetune", "data", "run")
    assert (results["steps"], results["n"]) == (6, 5) and "val/blue/001.jpg" in results["left_out"][0]
    shown = capsys.readouterr().err
    assert shown.count("red/003.jpg") == shown.count("blue/001.jpg") == 1
    rows = main("predict", "--checkpoint run --input data/val --output p.csv")
    assert [row[1] is None for row in rows] == [False, True, False, False, False, False]
    with pytest.raises(UsageError, match=r"1 of 24 .*--max_unreadable"):
        train("finetune", "data", "strict", "--max_unreadable 0")


def test_a_batch_larger_than_the_data_is_reduced_aloud(photos, capsys):
    assert train("pretrain", photos, "run", "--batch_size 64")["steps"] == 2
    assert "reduced from 64 to 48" in capsys.readouterr().err


@pytest.mark.parametrize("channels", [1, 4, 13])
def test_wide_images_of_any_channel_count_pretrain_fine_tune_and_visualise(channels):
    images = np.random.default_rng(0).integers(256, size=(20, 64, 256, channels), dtype=np.uint8)
    np.savez("data.npz", images=images, labels=np.arange(20) % 2)
    train("pretrain", "data.npz", "mae", "--input_size 64 256 --patch_size 16 --max_steps 1")
    assert checkpoint("mae")["model"]["patch_embed.proj.weight"].shape == (16, channels, 16, 16)
    assert main("finetune", "--finetune mae --data_path data.npz --batch_size 8 --max_steps 1")["n"] == 2
    assert main("visualize", "--checkpoint mae --input data.npz --output v.png --num 1").height == 3 * 66 + 2
    with pytest.raises(ModelError, match="patch_size 16 does not divide input_size 60×256"):
        train("pretrain", "data.npz", "bad", "--input_size 60 256 --patch_size 16")


def test_exif_turns_photographs_upright_unless_it_is_ignored(photos):
    train("pretrain", photos, "run", "--max_steps 1")
    picture, exif = Image.open(photos / "val/red/000.png"), Image.Exif()
    exif[0x0112] = 3
    Path("in").mkdir()
    picture.save("in/a.png")
    picture.rotate(180).save("in/b.png", exif=exif)
    upright, ignored = (
        main("embed", f"--checkpoint run --input in --output e.npz {f}")["features"] for f in ("", "--ignore_exif")
    )
    assert np.allclose(*upright, atol=1e-6) and not np.allclose(*ignored, atol=1e-3)


def test_a_csv_file_gives_the_run_that_its_folders_do(photos):
    shutil.copytree(photos / "train", "data")
    rows = [f"{file.relative_to('data')};{file.parent.name}" for file in sorted(Path("data").glob("*/*"))]
    train("cifar", "data", "a")
    Path("data/labels.csv").write_bytes("\r\n".join(["Path;Label", *rows]).encode("utf-8-sig"))
    train("cifar", "data/labels.csv", "b")
    assert_same_run("a", "b")


@pytest.mark.processes
def test_uneven_shards_are_split_over_ranks_and_workers_and_resume():
    write_photos(Path("files"), {"red": 23}, LARGE)
    Path("shards").mkdir()
    files = sorted(Path("files/red").iterdir())
    for name, part in (("a", files[:20]), ("b", files[20:])):
        with tarfile.open(f"shards/{name}.tar", "w") as shard:
            for file in part:
                shard.add(file, file.name)
    flags = "--batch_size 2 --num_workers 2 --resume auto"
    for folder, stop in (("run", 3), ("run", 7), ("unbroken", 7)):
        ended = in_processes(train, "pretrain", "shards", folder, f"{flags} --max_steps {stop}", ranks=2)
        assert [rank.value["steps"] for rank in ended] == [stop, stop]
    assert_same_run("run", "unbroken")


def listing_noted(*run):
    from data_pipeline import opening

    list_path = opening.list_path
    opening.list_path = lambda *arguments: Path(f"listed-by-{misc.get_rank()}").touch() or list_path(*arguments)
    return train(*run)


@pytest.mark.processes
def test_only_the_master_lists_the_files(photos):
    assert all(rank.value for rank in in_processes(listing_noted, "pretrain", photos, "run", "--max_steps 1", ranks=2))
    assert [path.name for path in Path().glob("listed-*")] == ["listed-by-0"]


def test_check_data_lists_a_picture_that_is_in_both_splits(photos, capsys):
    shutil.copytree(photos, "data")
    shutil.copy("data/train/red/002.png", "data/val/red/copy.png")
    findings = main("check_data", "--data_path data")
    assert len(findings["problems"]) == 1 and "copy.png" in capsys.readouterr().out and Image.open("contact_sheet.png")
    with pytest.raises(UsageError, match="1 problems"):
        main("check_data", "--data_path data --strict")
