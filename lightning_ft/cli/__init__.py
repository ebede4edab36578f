"""The `lightning-ft` command."""
