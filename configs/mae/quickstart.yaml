# What `python main_pretrain.py` runs when given no config and no data: a small model that learns in minutes on a CPU.
# The values are ours, chosen on held-out training images. Measured: see docs/results.md.
default_model: mae_vit_micro_patch4
epochs: 2
warmup_epochs: 0.2
batch_size: 32
blr: 1.6e-2
min_crop: 0.8
val_images: 1000
log_interval: 40
