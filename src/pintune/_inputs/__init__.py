"""What users pass as ``x``: in memory, in mapped files or behind a ``Dataset``."""
