"""The default edit: each fix gets a neuron that fires on its question, and writes its answer."""
