# What `python main_cifar.py` runs when given no config and no data: a narrow fastnet, for under a minute on a CPU.
# The values are scaled down from cifar10_fast.yaml. Measured: see docs/results.md.
default_model: fastnet
widths: [24, 48, 64]
epochs: 3
batch_size: 200
optimizer: muon
lr: 0.12
schedule: linear
momentum: 0.85
weight_decay: 2e-6
smoothing: 0.2
shift: 1
padding: reflect
flip: alternating
flip_eval: true
