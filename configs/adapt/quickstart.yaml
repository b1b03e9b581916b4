# What `python main_adapt.py` runs when given no config and no data: a new network, in under a minute on a CPU.
# The values are ours, and not tuned. Measured, one seed: probe_acc1 rises from 68.2 to 75.5.
default_model: smallnet
optimizer: muon
epochs: 2
warmup_epochs: 0.2
batch_size: 64
lr: 6e-3
schedule: linear
log_interval: 40
