# The published ImageNet fine-tuning of ViT-H (He et al. 2022), 86.9% top-1. Not run here.
base: imagenet_base.yaml
model: vit_huge_patch14
epochs: 50
blr: 1e-3
layer_decay: 0.75
drop_path: 0.3
