# For a hundred to a few thousand labels, after pretraining. It takes its architecture and sizes from --finetune.
# The values are ours, chosen on held-out training images of EuroSAT and the built-in sample.
# Measured: see docs/results.md.
default_model: vit_micro_patch4
optimizer: muon
lr: 2e-3
layer_decay: 0.9
epochs: 38
warmup_epochs: 3
min_epoch_images: 200
batch_size: 32
drop_path: 0
min_crop: 0.75
mixup: 0.4
cutmix: 1
min_augmented_images: 500  # crops and mixing helped with 1,000 labels, and mixing hurt with 100
aa: none
reprob: 0
eval_interval: 38
log_interval: 100
