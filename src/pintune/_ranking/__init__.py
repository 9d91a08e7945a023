"""Cross-encoders and embedding models: the kind of pin, and how they are run."""
