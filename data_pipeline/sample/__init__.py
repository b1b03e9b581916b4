"""The built-in sample of Fashion-MNIST, and the script that draws it."""
