# BigGAN-PyTorch's own CIFAR-10 recipe. Brock et al. 2019 report FID 14.7. The 9.6 of Zhao et al. 2020 comes from
# other settings, which cifar10_paper.yaml has. Not run here. It takes --data_path, or --dataset cifar10 to download.
resolution: 32
epochs: 500
batch_size: 50
num_D_steps: 4
G_lr: 2e-4
D_lr: 2e-4
G_attn: 0
D_attn: 0
G_init: N02
D_init: N02
ema: true
ema_start: 1000
extractor: inception
eval_interval: 20
