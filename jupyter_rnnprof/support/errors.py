"""The error for input that cannot be used."""


class InputError(ValueError):
    """Bad input. The message is one line that names the thing, the cause and the way out."""


class ColumnError(InputError):
    """Bad input that another choice of column would mend. ``way_out`` spells that choice as ``read_lengths`` does."""

    def __init__(self, cause: str, way_out: str = "") -> None:
        super().__init__(f"{cause} {way_out}")
        self.cause, self.way_out = cause, way_out
