"""What BigGAN-PyTorch's flags can add to a run's reports: singular values, and every sheet of samples."""

import torch
from PIL import Image
from torch import nn

from models.formats.remote import as_path
from recipes.gan.options import BigGANOptions
from training.run import Run
from util import misc
from util.files import write_picture
from util.storage import write_to


def log_singular_values(G: nn.Module, D: nn.Module, run: Run, options: BigGANOptions) -> None:
    """From now on, as often as the options ask."""
    exact_G, exact_D = options.log_G_spectra, options.log_D_spectra
    interval = options.sv_log_interval or (options.sample_every if exact_G or exact_D else None)
    run.every(interval, lambda: run.scalars(_singular_values(G, "G", exact_G) | _singular_values(D, "D", exact_D)))


def _singular_values(network: nn.Module, name: str, exact: bool) -> dict[str, float]:
    """Each spectral norm's estimate and, if `exact`, its weight's three largest values. Every rank must call it."""
    state = network.state_dict()
    layers = [key.removesuffix(".sv0") for key in state if key.endswith(".sv0")]
    estimates = misc.backend().fetch([state[f"{layer}.sv0"] for layer in layers])
    values = {f"{name}_sv/{layer}": estimate.item() for layer, estimate in zip(layers, estimates, strict=True)}
    for layer in layers if exact else ():
        weight = misc.backend().fetch(state[f"{layer}.weight"])
        largest = torch.linalg.svdvals(weight.flatten(1))[:3].tolist() if misc.is_main_process() else []
        values |= {f"{name}_spectrum/{layer}/{place}": value for place, value in enumerate(largest)}
    return values


def archive_picture(picture: Image.Image, root: str, run: Run) -> None:
    target = as_path(root) / run.folder.name / f"samples-{run.step}.png"
    try:
        write_to(target, lambda file: write_picture(file, picture))
    except Exception as error:  # a driver may raise anything, and training must go on
        misc.warn(f"cannot write {target}: {error}")
