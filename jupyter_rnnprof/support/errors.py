"""The error for input that cannot be used."""


class InputError(ValueError):
    """Bad input. The message is one line that names the thing, the cause and the way out."""


class ColumnError(InputError):
    """Bad input that another choice of column would mend. ``way_out`` spells that choice as ``read_lengths`` does."""

    def __init__(self, cause: str, way_out: str = "") -> None:
        super().__init__(f"{cause} {way_out}")
        self.cause, self.way_out = cause, way_out


def too_new(path: object, version: object, newest: int) -> InputError:
    return InputError(
        f"{path} is from a newer release: its format version is {version}, and this one reads up to {newest}. "
        "Upgrade jupyter_rnnprof."
    )
