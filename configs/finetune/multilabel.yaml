# small_data, for images with several labels: larger crops, since a crop that cuts a thing out keeps its label.
# The values are ours, and not tuned. It takes --data_path and --finetune.
task: multilabel
epochs: 15
warmup_epochs: 2
batch_size: 16
lr: 5e-4
layer_decay: 0.7
drop_path: 0.1
min_crop: 0.8
aa: rand-m5-mstd0.5-inc1
reprob: 0
smoothing: 0
clip_grad: 1.0
