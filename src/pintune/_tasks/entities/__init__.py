"""Token classifiers, which find named entities."""
