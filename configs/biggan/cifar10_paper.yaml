# The baseline of Zhao et al. 2020 (biggan-cifar10.sh in mit-han-lab/data-efficient-gans): FID 9.6, of 10,000 samples
# against the test images. Not run here. It takes --data_path, or --dataset cifar10 to download.
base: cifar10.yaml
epochs: 1000
augment: true
num_inception_images: 10000
real_split: val
eval_interval: 16  # 4,000 steps
