# The control for few_labels.yaml: the same network from scratch. `baselines` sets its epochs, for equal time.
# The values are ours, and not tuned. Measured: see docs/results.md.
base: few_labels.yaml
default_model: vit_micro_patch4
layer_decay: 1
epochs: 50
warmup_epochs: 4
min_crop: 0.8
reprob: 0.25
drop_path: 0.1
