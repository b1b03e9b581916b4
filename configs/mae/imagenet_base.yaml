# The published ImageNet pretraining of ViT-B (He et al. 2022), which fine-tunes to 83.6%. Not run here.
# It takes --data_path. Each device takes as many images as fit, and gradients accumulate up to the effective batch.
model: mae_vit_base_patch16
input_size: 224
epochs: 1600
warmup_epochs: 40
batch_size: 64
largest_batch: true
effective_batch_size: 4096
blr: 1.5e-4
weight_decay: 0.05
mask_ratio: 0.75
norm_pix_loss: true
