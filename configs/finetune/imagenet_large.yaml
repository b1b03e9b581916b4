# The published ImageNet fine-tuning of ViT-L (He et al. 2022), 85.9% top-1. Not run here.
base: imagenet_base.yaml
model: vit_large_patch16
epochs: 50
blr: 1e-3
layer_decay: 0.75
drop_path: 0.2
