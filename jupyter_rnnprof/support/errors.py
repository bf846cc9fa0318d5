"""The error for input that cannot be used."""


class InputError(ValueError):
    """Bad input. The message is one line that names the thing, the cause and the way out."""


class ColumnError(InputError):
    """Bad input that an option of ``read_lengths`` may mend. ``way_out`` spells its options as that function does."""

    def __init__(self, cause: str, way_out: str = "", place: str = "") -> None:
        super().__init__(f"{place}: {cause} {way_out}" if place else f"{cause} {way_out}")
        self.cause, self.way_out, self.place = cause, way_out, place

    def inside(self, source: str) -> "ColumnError":
        """The same error, with the name of the file before its place."""
        return ColumnError(self.cause, self.way_out, f"{source}, {self.place}" if self.place else source)


def too_new(path: object, version: object, newest: int) -> InputError:
    return InputError(
        f"{path} is from a newer release: its format version is {version}, and this one reads up to {newest}. "
        "Upgrade jupyter_rnnprof."
    )
