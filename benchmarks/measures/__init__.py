"""Each measure is a function of an `Effort` that yields rows and plots."""
