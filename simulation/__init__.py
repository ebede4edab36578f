"""Runs the production supervisors and members on a fake clock, network and coordinator. See docs/verification.md."""
