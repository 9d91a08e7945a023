"""The experiment of the paper: its trials, its table and its plots."""
