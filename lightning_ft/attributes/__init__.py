"""The state that the user's objects hold outside any checkpoint: found, compared, put back, and sent to others."""
