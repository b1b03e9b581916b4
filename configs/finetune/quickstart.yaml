# What `python main_finetune.py` runs when given no config and no data. It takes its architecture from --finetune.
# The values are ours, chosen on held-out training images. Measured: see docs/results.md.
default_model: vit_micro_patch4
epochs: 6
warmup_epochs: 0.5
batch_size: 32
lr: 3e-3
layer_decay: 0.9
drop_path: 0
min_crop: 1
aa: none
reprob: 0
eval_interval: 3
log_interval: 80
