"""A character-level GPT, trained through the loss of its replicas. Start at `train.py`."""
