# The published ImageNet pretraining of ViT-L (He et al. 2022), which fine-tunes to 85.9%. Not run here.
base: imagenet_base.yaml
model: mae_vit_large_patch16
