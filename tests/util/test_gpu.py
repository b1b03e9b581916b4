from pathlib import Path
from unittest.mock import patch

import pytest
import torch
from stand_ins.steady_steps import steady_steps
from support import TINY, assert_same_moments, log_lines, train, write_photos
from test_fast_loading import epoch, images_in
from torch.nn.attention import SDPBackend, sdpa_kernel

from data_pipeline.loading.in_memory import in_memory
from data_pipeline.views import ResizedCropView, ShiftView
from recipes.autoencoder_evaluation import Evaluation
from util import misc

pytestmark = pytest.mark.gpu


def test_pretraining_on_a_gpu_gives_the_cpus_answer(photos):
    cpu, gpu = (train("pretrain", photos, device, f"--device {device} --max_steps 5") for device in ("cpu", "cuda"))
    assert gpu["val_loss"] == pytest.approx(cpu["val_loss"], rel=1e-4)
    assert_same_moments("cuda", "cpu", 1e-3)


@pytest.mark.parametrize("precision", ["auto", "fp16"])
@pytest.mark.parametrize("recipe", TINY)
def test_every_recipe_trains_and_resumes_on_a_gpu(recipe, precision, photos):
    flags = f"--device cuda --precision {precision} --resume auto"
    assert [train(recipe, photos, "run", f"{flags} --max_steps {steps}")["steps"] for steps in (3, 8)] == [3, 8]


@pytest.mark.parametrize("recipe", TINY)
def test_every_recipe_compiles_on_a_gpu_and_keeps_eagers_loss(recipe, photos):
    for name, flags in (("eager", ""), ("compiled", "--compile")):
        train(recipe, photos, name, f"--device cuda --max_steps 2 {flags}")
    assert log_lines("compiled")[0]["train_loss"] == pytest.approx(log_lines("eager")[0]["train_loss"], rel=0.05)


@pytest.mark.parametrize("flags", ["", "--cross_decoder --pred_share 0.5"])
def test_bf16_pretraining_needs_no_other_kernel_than_flash_attention(flags, photos):
    with sdpa_kernel(SDPBackend.FLASH_ATTENTION), patch.object(Evaluation, "_draw"):  # the picture is drawn in fp32
        flags += " --device cuda --precision bf16 --embed_dim 32 --decoder_embed_dim 32"
        assert train("pretrain", photos, "run", flags)["val_loss"] < log_lines("run")[0]["val_loss"]


@pytest.mark.parametrize("recipe", TINY)
def test_by_cudas_own_count_no_recipe_waits_in_its_steady_steps(recipe, photos):
    with steady_steps(lambda is_steady: torch.cuda.set_sync_debug_mode("error" if is_steady else "default")):
        assert train(recipe, photos, "run", "--device cuda --precision auto --max_steps 5")["steps"] == 5


def test_tf32_is_off_only_in_fp32(photos):
    for precision, expected in (("tf32", "high"), ("fp32", "highest"), ("bf16", "high")):
        train("pretrain", photos, precision, f"--device cuda --precision {precision} --max_steps 1")
        assert torch.get_float32_matmul_precision() == expected


def test_prefetched_batches_arrive_whole_while_the_device_is_busy():
    batches = [torch.full((1 << 22,), float(number)).pin_memory() for number in range(30)]
    busy, means = torch.randn(4096, 4096, device="cuda"), []
    for batch in misc.backend().prefetched(batches, torch.device("cuda")):
        busy @ busy
        means.append(batch.mean())
    assert torch.stack(means).tolist() == pytest.approx(list(range(30)))


@pytest.mark.parametrize("size", [(16, 16), (80, 120)])
@pytest.mark.parametrize("view", [ResizedCropView((16, 16)), ShiftView((16, 16))], ids=type)
def test_batches_decoded_and_cropped_on_a_gpu_are_the_hosts(view, size, monkeypatch):
    write_photos(Path("jpegs"), {"red": 6, "green": 6}, size, suffix="jpg")
    images, _ = in_memory(images_in("jpegs"))
    (expected, labels), _ = epoch(images, view)
    monkeypatch.setattr(misc.backend(), "device", torch.device("cuda", 0))
    (found, same_labels), _ = epoch(images, view, workers=2, device_augment=True)
    assert torch.equal(labels, same_labels) and (found.float() - expected).abs().mean() < 2


def test_cuda_graphs_accumulate_eagers_gradients_when_it_compiles(photos):
    for name, flags in (("eager", ""), ("compiled", "--compile")):
        train("pretrain", photos, name, f"--device cuda --batch_size 4 --accum_iter 3 {flags}")
    assert_same_moments("compiled", "eager", 1e-2)
