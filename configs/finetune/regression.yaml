# small_data, for numbers: no colour changes and hardly any cropping, which would alter what is measured.
# Add --no_flip if a number is a position or an angle.
# The values are ours, and not tuned. It takes --data_path and --finetune.
task: regression
epochs: 15
warmup_epochs: 2
batch_size: 16
lr: 5e-4
layer_decay: 0.7
drop_path: 0.1
min_crop: 0.9
crop_pct: 1.0
aa: none
reprob: 0
clip_grad: 1.0
