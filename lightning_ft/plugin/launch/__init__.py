"""In the process that calls `fit`: checks the trainer, starts the supervisor, and takes the result back."""
