# The quickstart, a little wider, for half an hour of CIFAR-10 on a CPU. It shows that training works, and no more.
# Measured: see docs/results.md.
base: quickstart.yaml
G_ch: 6
D_ch: 10
batch_size: 32
train_images: 25000
epochs: 5
ckpt_interval: 1
ema_decay: 0.995
ema_start: 200
log_interval: 100
