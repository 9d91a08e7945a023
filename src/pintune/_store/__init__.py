"""Output folders: how they are written, and the ledger that they carry."""
