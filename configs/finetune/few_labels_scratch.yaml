# The control for few_labels.yaml: the same network from scratch. Its epochs take as long as mae/sample_best and
# few_labels together; `baselines` sets them for other checkpoints.
# The values are ours, chosen on held-out training images of the built-in sample. Measured: see docs/results.md.
base: few_labels.yaml
lr: 4e-3
layer_decay: 1
epochs: 125
warmup_epochs: 6
batch_size: 50
min_crop: 0.7
min_augmented_images: 1
eval_interval: 125
