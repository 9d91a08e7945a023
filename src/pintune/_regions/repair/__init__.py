"""Change the weights until the regions are proved, and change few other answers."""
