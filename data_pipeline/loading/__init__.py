"""From a set of images to batches."""
