# For a few hundred photographs and a pretrained model: small batches, gentle crops, and early layers held back.
# The values are ours, scaled down from the ImageNet recipe, and not tuned. It takes --data_path and --finetune.
epochs: 15
warmup_epochs: 2
batch_size: 16
lr: 5e-4
layer_decay: 0.7
drop_path: 0.1
min_crop: 0.5
aa: rand-m5-mstd0.5-inc1
reprob: 0
clip_grad: 1.0
