# sample_exact.yaml's fine-tuned accuracy in under a fifth of the time: sample_fast.yaml with Muon and HOG.
# The values are ours, chosen on held-out training images. Measured: see docs/performance.md.
base: sample_fast.yaml
optimizer: muon
target: hog
lr: 4e-3
epochs: 9
warmup_epochs: 0.9
