"""Causal language models: the kind of pin, its runtime and its defaults."""
