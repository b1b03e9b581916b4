# For some hundreds of images with masks, and a CPU. Give it a backbone, such as --finetune facebook/dinov2-small.
# Sizes come from the data. The values are ours, chosen on held-out training images of CamVid.
# Measured: see docs/results.md.
default_model: smallnet
max_window: 256
optimizer: muon
backbone_muon: false
lr: 8e-3
backbone_lr_scale: 0.004
layer_decay: 0.9
epochs: 3
warmup_epochs: 0.2
batch_size: 2
min_scale: 0.9
max_scale: 1.5
color_jitter: 0.2
balance: true
eval_interval: 100
log_interval: 60
