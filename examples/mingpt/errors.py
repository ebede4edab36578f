"""The example's own error."""


class BadInput(ValueError):
    """A file or a setting cannot be used. The message is one line, and says what to do."""
