# The DiffAugment run of Zhao et al. 2020 (DiffAugment-biggan-cifar10.sh in mit-han-lab/data-efficient-gans): FID 8.7.
# Not run here.
base: cifar10_paper.yaml
diffaugment: true
diffaugment_policy: [translation, cutout]
