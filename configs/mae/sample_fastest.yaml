# For about a fifth of sample_exact.yaml's time: sample_fast.yaml with Muon and HOG.
# The values are ours, chosen on held-out training images. Measured: see docs/performance.md.
base: sample_fast.yaml
optimizer: muon
target: hog
lr: 4e-3
epochs: 12
warmup_epochs: 1.2
