"""Pins: what a model must answer, and the rows that say so."""
