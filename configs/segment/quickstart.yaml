# What `python main_segment.py` runs when given no config and no data: scenes made of the built-in sample.
# The values are ours, and not tuned. Measured: see docs/results.md.
default_model: smallnet
head_width: 64
optimizer: muon
lr: 5e-3
epochs: 8
warmup_epochs: 0.5
batch_size: 16
min_scale: 1
max_scale: 1
eval_interval: 4
log_interval: 80
