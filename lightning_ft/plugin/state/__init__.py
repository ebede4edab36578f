"""A trainer's whole state between two steps, saved and restored."""
