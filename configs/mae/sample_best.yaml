# The best ViT for the built-in sample in a few minutes of a CPU: then finetune/few_labels.
# The values are ours, chosen on held-out training images. Measured: see docs/results.md.
base: sample_fastest.yaml
min_crop: 0.5
epochs: 24
warmup_epochs: 1.5
val_images: 500
