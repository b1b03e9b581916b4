"""Readers of the weight formats. Each gives `Weights`: an architecture and tensors under the original keys."""
