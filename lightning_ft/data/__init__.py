"""Batches and random numbers as functions of their coordinates, so that any replica can compute any shard."""
