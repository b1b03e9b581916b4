# cifar10.yaml with DiffAugment: FID 8.7 in Zhao et al. 2020. Not run here.
base: cifar10.yaml
diffaugment: true
