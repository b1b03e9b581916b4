# What `python main_linprobe.py` runs when given no config and no data. It takes its architecture from --finetune.
# The values are ours. Measured: see docs/results.md.
base: small_data.yaml
default_model: vit_micro_patch4
epochs: 20
warmup_epochs: 2
batch_size: 128
lr: 1e-2
weight_decay: 0.01
eval_interval: 10
log_interval: 80
