"""What holds pins up while someone else trains the model."""
