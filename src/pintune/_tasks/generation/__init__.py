"""Models that write a text."""
