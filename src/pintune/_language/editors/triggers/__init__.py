"""Fixes of a chat model: each gets a neuron that fires on its question, and writes its answer."""
