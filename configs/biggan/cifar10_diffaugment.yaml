# cifar10.yaml with all of DiffAugment. It has no published figure: the FID 8.7 of Zhao et al. 2020 comes from
# other settings, which cifar10_diffaugment_paper.yaml has. Not run here.
base: cifar10.yaml
diffaugment: true
