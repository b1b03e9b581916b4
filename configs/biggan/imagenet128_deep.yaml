# The published BigGAN-deep recipe at 128×128 (Brock et al. 2019). Not run here. It takes --data_path.
base: imagenet128.yaml
model: BigGANdeep
G_ch: 128
D_ch: 128
G_depth: 2
D_depth: 2
dim_z: 128
