"""What belongs to one recipe: its options, and how it builds its model. `training` has what all of them share."""
