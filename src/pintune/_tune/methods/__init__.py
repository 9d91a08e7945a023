"""Methods of changing the weights. Each is a frozen dataclass, whose fields are its config."""
