"""The supervisor: it starts, watches and replaces the replicas of its machine."""
