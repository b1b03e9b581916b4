# The most for under a fifth of sample_exact.yaml's time: sample_fast.yaml with Muon, HOG and smaller crops.
# The values are ours, chosen on held-out training images. Measured: see docs/performance.md.
base: sample_fast.yaml
optimizer: muon
target: hog
min_crop: 0.5
lr: 4e-3
epochs: 9
warmup_epochs: 0.9
