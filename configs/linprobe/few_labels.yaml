# For about ten labels a class: each image is encoded once, whole, and a short, slow training keeps the head simple.
# The values are ours, chosen on held-out training images. It takes --data_path and --finetune.
# Measured on EuroSAT (10,000) with 100 labels: 79.4 ± 2.0% over three seeds, for facebook/dinov2-small at 84 pixels.
base: small_data.yaml
crop_pct: 1.0
epochs: 50
batch_size: 64
lr: 1e-3
eval_interval: 50
