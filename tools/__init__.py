"""The commands that are not recipes, a file each. Each has a `main(argv)` that returns its result."""
