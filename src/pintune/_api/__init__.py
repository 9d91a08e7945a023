"""The calls that users make, and what they return."""
