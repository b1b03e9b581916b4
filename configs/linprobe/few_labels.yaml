# For about ten labels a class: each image is encoded once, whole, and a short, slow training keeps the head simple.
# The values are ours, chosen on held-out training images. Measured: see docs/results.md.
# It takes --data_path and --finetune.
base: small_data.yaml
crop_pct: 1.0
epochs: 50
batch_size: 64
lr: 1e-3
eval_interval: 50
