# For some thousands of unlabelled images and a CPU: a student of 0.3 M parameters. It takes --data_path and --teacher.
# The values are ours, chosen on held-out training images. Measured on EuroSAT (10,000), from facebook/dinov2-small and
# then with linprobe/few_labels.yaml on 100 labels: 85.6 ± 1.0% over three seeds, in 8 core-minutes with the teacher's.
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
