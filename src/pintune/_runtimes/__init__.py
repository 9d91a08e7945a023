"""Where a pin must hold: the calls that users serve a model with."""
