# The quickstart's model, pretrained for longer: the checkpoint that docs/results.md fine-tunes. Measured there.
base: quickstart.yaml
epochs: 12
warmup_epochs: 1
eval_interval: 4
log_interval: 80
