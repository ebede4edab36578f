"""Runs the production supervisors and engine on a fake clock, network and disk. See docs/verification.md."""
