import difflib
import importlib
import sys
from typing import NoReturn

import vision_recipes

COMMANDS = {name: f"main_{name}" for name in vision_recipes.RECIPES}
COMMANDS |= {name.replace("_", "-"): f"tools.{name}" for name in vision_recipes.TOOLS}
USAGE = """usage: vision-recipes COMMAND [options]. Each command explains itself with --help.

Start here, with a folder of images and few labels or none:
  suggest     Choose the images that are most worth labelling
  fit         Make the best classifier that the labels and the time allow
  predict     Label new images, or draw their masks
Train by a recipe:
  pretrain    A masked autoencoder, without labels
  adapt       Any pretrained backbone to your images, without labels
  distill     A small model that learns another's features, without labels
  finetune    A classifier, from pretrained weights or from scratch
  linprobe    A head on frozen weights
  segment     A class for each pixel
  cifar       A small convolutional classifier, from scratch
  biggan      A generator of images
Use and judge what you have:
  check-data  Read every image, and report classes, sizes and problems
  embed       Write each image's features
  export      Write a model for ONNX, timm or transformers
  visualize   Draw an autoencoder's reconstructions
  sample      Draw images from a BigGAN
  fid         Score generated images against real ones
  baselines   Tell whether pretraining paid, and which model to use
  sweep       Run a grid of options and seeds
  compare     Put runs side by side"""


def main() -> NoReturn:
    name = sys.argv.pop(1) if sys.argv[1:] else "--help"  # the command reads the rest
    if name in ("-h", "--help", "--help_all"):
        print(USAGE)
        sys.exit(0)
    if name.replace("_", "-") not in COMMANDS:
        hint = "".join(f' Did you mean "{close}"?' for close in difflib.get_close_matches(name, COMMANDS, n=1))
        print(f'error: there is no command "{name}".{hint}\n{USAGE}', file=sys.stderr)
        sys.exit(2)
    from util.cli import exit_with  # it imports torch, for which --help should not wait

    command = importlib.import_module(f"vision_recipes.{COMMANDS[name.replace('_', '-')]}")
    exit_with(command.main)


if __name__ == "__main__":
    main()
