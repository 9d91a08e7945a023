"""Pins on whole boxes of inputs: proved, and repaired against their proofs."""

# Each registers itself for the kind, which is no use without them.
from pintune._regions import clashes as clashes
from pintune._regions.repair import method as method
