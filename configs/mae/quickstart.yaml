# What `python main_pretrain.py` runs when given no config and no data: a small model that learns in minutes on a CPU.
# The values are ours, chosen on held-out training images. Measured: see docs/results.md.
default_model: mae_vit_micro_patch4
epochs: 3
warmup_epochs: 0.3
batch_size: 64
blr: 1.2e-2
min_crop: 0.8
val_images: 1000
