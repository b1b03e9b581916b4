# For continuing from published weights on a few hundred photographs: a low rate and gentle crops.
# The values are ours, and not tuned. It takes --init and --data_path; docs/guide.md uses it.
epochs: 20
warmup_epochs: 0.5
batch_size: 16
lr: 5e-5
min_crop: 0.5
val_images: 64
