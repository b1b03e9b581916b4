"""A store gives the bytes or the array of a row."""
