# MAE's published optimizer settings on a ViT-Tiny with 4-pixel patches, for a GPU. No result is claimed: not run here
# beyond its first steps. It takes --data_path, or --dataset cifar10 to download.
model: mae_vit_tiny_patch4
input_size: 32
epochs: 400
warmup_epochs: 40
effective_batch_size: 512
blr: 1.5e-4
min_crop: 0.6
norm_pix_loss: true
eval_interval: 5
