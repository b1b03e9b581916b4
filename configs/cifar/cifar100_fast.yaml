# cifar10_fast.yaml with twice the epochs, on CIFAR-100, which it downloads into --data_path. Not run here.
base: cifar10_fast.yaml
dataset: cifar100
mean: [0.5071, 0.4865, 0.4409]
std: [0.2673, 0.2564, 0.2762]
epochs: 16
