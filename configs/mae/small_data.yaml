# For some thousands of images, a CPU and few labels: then finetune/few_labels. Sizes come from the data.
# The values are ours, chosen on held-out training images of EuroSAT. Measured: see docs/results.md.
default_model: smallnet
target: texture
mask_ratio: 0.4
visible_weight: 1
optimizer: muon
lr: 5e-3
epochs: 8
warmup_epochs: 0.4
batch_size: 32
min_crop: 1
val_images: 500
eval_interval: 4
log_interval: 125
