"""Reads event logs back, and shows what a run went through. Nothing here imports Lightning or torch."""
