"""The error for input that cannot be used."""


class InputError(ValueError):
    """Bad input. The message is one line that names the thing, the cause and the way out."""
