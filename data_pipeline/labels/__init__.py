"""From the columns of a listing to the labels of a task."""
