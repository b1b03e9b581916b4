# The published ImageNet fine-tuning of ViT-B (He et al. 2022), 83.6% top-1. Not run here.
# It takes --data_path and --finetune. On fewer than 32 devices, gradients accumulate up to the effective batch.
model: vit_base_patch16
input_size: 224
epochs: 100
warmup_epochs: 5
batch_size: 32
effective_batch_size: 1024
blr: 5e-4
layer_decay: 0.65
drop_path: 0.1
mixup: 0.8
cutmix: 1.0
