import pytest
from support import TINY, assert_same_moments, train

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
