"""Inputs without answers, as in a log: what a change does to them, and how they can soften it."""
