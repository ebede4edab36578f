"""Logged values and torchmetrics, with the same outcome whoever computed which shard."""
