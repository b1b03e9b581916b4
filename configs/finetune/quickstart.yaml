# What `python main_finetune.py` runs when given no config and no data. It takes its architecture from --finetune.
# The values are ours, chosen on held-out training images. Measured: see docs/results.md.
default_model: vit_micro_patch4
epochs: 10
warmup_epochs: 1
batch_size: 32
lr: 2e-3
layer_decay: 0.75
drop_path: 0
min_crop: 0.85
aa: none
reprob: 0
eval_interval: 5
log_interval: 80
