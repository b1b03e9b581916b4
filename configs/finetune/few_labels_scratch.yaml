# The control for few_labels.yaml: the same network from scratch. `baselines` sets its epochs, for equal time.
# The values are ours, and not tuned. One seed reached 82.3% on held-out training images of the built-in sample, with 1,000 labels.
base: few_labels.yaml
layer_decay: 1
epochs: 50
warmup_epochs: 4
min_crop: 0.8
reprob: 0.25
drop_path: 0.1
