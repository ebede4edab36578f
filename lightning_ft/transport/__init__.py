"""Breakable gloo groups, the pre-barrier and reductions. Nothing here imports Lightning."""
