# The published ImageNet linear probe of ViT-L (He et al. 2022), 76.0% top-1. Not run here.
base: imagenet_base.yaml
model: vit_large_patch16
epochs: 50
