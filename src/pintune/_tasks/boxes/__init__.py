"""What the tasks share whose rows may give ranges of numbers."""
