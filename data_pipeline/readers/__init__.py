"""Readers list what is at a path. See docs/data.md."""
