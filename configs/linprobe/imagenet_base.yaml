# The published ImageNet linear probe of ViT-B (He et al. 2022), 67.8% top-1. Not run here.
# It takes --data_path and --finetune. On fewer than 32 devices, gradients accumulate up to the effective batch.
model: vit_base_patch16
input_size: 224
epochs: 90
warmup_epochs: 10
batch_size: 512
effective_batch_size: 16384
blr: 0.1
