"""Put on the `PYTHONPATH` of a program that is rehearsed."""
