# For a few hundred photographs: each is encoded once, and the head then trains in seconds.
# The values are ours. Measured: see docs/results.md. It takes --data_path and --finetune.
cache_features: true
optimizer: adamw
epochs: 60
warmup_epochs: 5
batch_size: 32
lr: 2e-3
weight_decay: 0.1
eval_interval: 20
