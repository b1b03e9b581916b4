"""The built-in sample of Fashion-MNIST, and the script that draws it.

teacher.safetensors is for main_distill.py's quickstart: the result of `python main_cifar.py --precision fp32`, which
learnt from the training images' labels, through `export --format safetensors`.
"""
