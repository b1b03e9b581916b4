"""BigGAN's options, its evaluation, and what it takes over from BigGAN-PyTorch."""
