"""Images of another depth than their set or their model are refused by name, and the way out works."""

from pathlib import Path

import numpy as np
import pytest
from PIL import Image
from support import main, train

from util.errors import UsageError
from vision_recipes import api

BYTES = np.random.default_rng(0).integers(0, 256, (40, 72, 72), np.uint8)
WORDS = BYTES.astype(np.uint16) * 257


def write(folder, images):
    Path(folder).mkdir(parents=True)
    for index, image in enumerate(images):
        Image.fromarray(image).save(f"{folder}/{index:02}.png")
    return folder


@pytest.mark.parametrize("flags", ["--num_workers 0", "--num_workers 1", "--cache"])
def test_a_run_refuses_an_odd_file_that_it_did_not_probe(flags):
    write("data/train", [BYTES[0], WORDS[1], *BYTES[2:]])
    write("data/val", BYTES[:1, ::-1])
    with pytest.raises(UsageError, match=r"^\S*01\.png holds 16 bits.*--full_precision$"):
        train("pretrain", "data", "refused", flags)
    train("pretrain", "data", "run", f"{flags} --full_precision --epochs 1 --warmup_epochs 0")
    assert "01.png holds 16 bits" in main("check_data", "--data_path data")["problems"][0]


@pytest.mark.parametrize(("first", "second"), [(BYTES, WORDS), (WORDS, BYTES)], ids=["8 bits", "16 bits"])
def test_held_out_images_and_a_models_inputs_have_the_depth_that_it_trained_on(first, second):
    write("data/train", first[:8])
    write("data/val", second[8:10])
    np.save("other.npy", second[8:10, None])
    for data, flags in (("data", ""), ("data/train", "--val_data other.npy")):
        with pytest.raises(UsageError, match=r"(val/00\.png|other\.npy) holds .* but other images"):
            train("pretrain", data, "refused", flags)
    train("pretrain", "data/train", "run", "--max_steps 1")
    expected = api.embed("run", write("same", first[8:10]))
    for data in ("data/val", "other.npy", list(second[8:10])):
        with pytest.raises(UsageError, match="but the model takes"):
            api.embed("run", data)
        np.testing.assert_allclose(api.embed("run", data, full_precision=True), expected, atol=0.05)


def test_held_out_images_of_twelve_bits_beside_sixteen_are_refused():
    with pytest.raises(UsageError, match=r"00\.png have values .* on another scale"):
        train("pretrain", write("data", WORDS[:8]), "run", f"--val_data {write('val', WORDS[8:10] >> 4)}")


def test_bytes_that_were_trained_on_as_floats_need_no_flag_later():
    train("pretrain", write("data", BYTES[:8]), "run", "--full_precision --max_steps 1")
    np.testing.assert_allclose(api.embed("run", "data"), api.embed("run", "data", full_precision=True), atol=0.05)
