"""The sizes past which a recording is not made, or not read."""

DEFAULT_BYTES = 256 * 2**20
MAX_FILE_BYTES = 16 * 2**30
MAX_HEADER_BYTES = 64 * 2**20
MAX_CALLS = 10_000
# A small file can describe a call that needs a great deal of memory, such as attention over a million positions.
MAX_WORKING_VALUES = 2**29
