# The published long-sequence pretraining (Hu et al. 2022): 784 patches, hidden in squares of 2×2. Not run here.
base: imagenet_base.yaml
input_size: 448
mask_downsampling: 2
