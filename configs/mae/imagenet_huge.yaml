# The published ImageNet pretraining of ViT-H (He et al. 2022), which fine-tunes to 86.9%. Not run here.
base: imagenet_base.yaml
model: mae_vit_huge_patch14
