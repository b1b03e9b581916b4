"""The first layer of a new fastnet, which is fitted to the data and never trained."""

from data_pipeline.image_set import ImageSet
from data_pipeline.loaders import EvalLoader
from data_pipeline.options import ReadingOptions
from data_pipeline.splits import at_most
from evaluation.inference import centre_view, normalised_for
from models.fastnet import FastNet
from util import misc

WHITENING_IMAGES = 5000


def fit_whitening(model: FastNet, images: ImageSet, args: ReadingOptions) -> None:
    loader = EvalLoader(at_most(images, WHITENING_IMAGES), centre_view(model), args, batch_size=WHITENING_IMAGES)
    (pixels, _), indices = next(iter(loader))
    model.fit_whitening(normalised_for(model, misc.all_gather_cat(pixels[indices >= 0])))
