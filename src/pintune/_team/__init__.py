"""Several processes that share the sweeps of one call."""
