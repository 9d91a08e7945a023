"""``tune`` and ``verify``, and the problem that every way of changing a model starts from."""
