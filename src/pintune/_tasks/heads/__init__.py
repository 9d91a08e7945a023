"""What a classifier's outputs mean: one class, several, or a number."""
