# For a pretrained ViT, some thousands of small images and a CPU. It takes --data_path and --init.
# The values are ours, chosen on held-out training images. Measured on EuroSAT (10,000), from facebook/dinov2-small:
# linprobe/few_labels.yaml on 100 labels rises from 79.4 ± 2.0% to 86.0 ± 1.5%, after 8 minutes on 2 cores.
lora_rank: 16
input_size: 84
epochs: 1
warmup_epochs: 0.1
batch_size: 48
lr: 2e-3
schedule: linear
val_images: 300
