"""The collectives that Lightning and the user's hooks call."""
