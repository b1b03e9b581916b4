"""The parts of `fit` and `suggest`. `search.py` puts them in order."""
