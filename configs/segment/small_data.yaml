# For some hundreds of images with masks, and a CPU. Give it a backbone, such as --finetune facebook/dinov2-small.
# Sizes come from the data. The values are ours, chosen on held-out training images of CamVid.
# Measured: see docs/results.md.
default_model: smallnet
freeze_backbone: true
max_window: 256
optimizer: muon
lr: 6e-3
epochs: 8
warmup_epochs: 0.2
batch_size: 2
min_scale: 0.9
max_scale: 1.2
color_jitter: 0.2
balance: true
eval_interval: 8
log_interval: 60
# With --no_freeze_backbone, these suit DINOv2.
backbone_lr_scale: 0.0015
backbone_muon: false
