# The classic recipe for ResNet-18 on 32×32 images: pad-4 crop, flip, and SGD on a cosine. Not run here beyond its
# first steps. It takes --data_path, or --dataset cifar10 or cifar100 to download.
model: resnet18_cifar
epochs: 200
effective_batch_size: 128
lr: 0.1
momentum: 0.9
weight_decay: 5e-4
shift: 4
eval_interval: 5
