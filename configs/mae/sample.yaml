# The quickstart's model, pretrained for longer: the checkpoint that docs/results.md fine-tunes. Measured there.
base: quickstart.yaml
epochs: 8
warmup_epochs: 0.5
eval_interval: 4
log_interval: 80
