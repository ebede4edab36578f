"""Lightning callbacks, one to a module."""
