# A small class-conditional BigGAN for a few minutes on two CPU cores.
# The values come from a short search on the first 10,000 Fashion-MNIST training images at 32 pixels.
# Measured: see docs/results.md.
model: BigGAN
resolution: 32
G_ch: 4
D_ch: 8  # the width goes to D, which learns the classes slowly with less
dim_z: 32
G_attn: "0"
D_attn: "0"
G_init: N02
D_init: N02

epochs: 4
batch_size: 16
num_D_steps: 1
G_lr: 2.0e-4
D_lr: 3.0e-4  # from about 1e-3, so narrow a D can end up giving every image the same score
G_B1: 0.5
D_B1: 0.5

ema: true
ema_decay: 0.99
ema_start: 100
