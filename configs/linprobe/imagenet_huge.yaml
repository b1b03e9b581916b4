# The published ImageNet linear probe of ViT-H (He et al. 2022), 77.2% top-1. Not run here.
base: imagenet_base.yaml
model: vit_huge_patch14
epochs: 50
