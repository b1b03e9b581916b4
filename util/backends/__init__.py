"""What differs between eager PyTorch and XLA. The rest of the project reaches it through `misc.backend()`."""
