# The settings published with cifar10-airbench's Muon run (Jordan 2024), which is meant for 94% in seconds on a GPU.
# Measured on a CPU and a JPEG copy of CIFAR-10: see docs/results.md. Not run on a GPU.
# It takes --data_path, or --dataset cifar10 to download.
model: fastnet
widths: [64, 256, 256]
mean: [0.4914, 0.4822, 0.4465]
std: [0.2470, 0.2435, 0.2616]
epochs: 8
effective_batch_size: 2000
optimizer: muon
lr: 0.24
schedule: linear
momentum: 0.85
weight_decay: 2e-6
smoothing: 0.2
shift: 2
padding: reflect
flip: alternating
flip_eval: true
eval_interval: 8
log_interval: 5
