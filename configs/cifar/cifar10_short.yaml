# cifar10_fast.yaml, narrowed and shortened to a few minutes on two CPU cores. Measured: see docs/results.md.
base: cifar10_fast.yaml
widths: [32, 96, 128]
epochs: 4
effective_batch_size: 500
lr: 0.16
log_interval: 20
