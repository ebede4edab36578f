"""Fault-tolerant data-parallel training for PyTorch Lightning."""
