"""Digests of state, and its transfer from one replica to another."""
