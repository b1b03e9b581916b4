# For some thousands of unlabelled images and a CPU: a student of 0.3 M parameters, from features that are computed once.
# The values are ours, chosen on held-out training images. Measured: see docs/results.md.
# It takes --data_path and --teacher. linprobe/few_labels.yaml comes next.
default_model: smallnet
teacher_min_side: 84
optimizer: muon
epochs: 20
warmup_epochs: 1
batch_size: 64
lr: 8e-3
schedule: linear
min_crop: 0.6
val_images: 300
eval_interval: 5
log_interval: 100
