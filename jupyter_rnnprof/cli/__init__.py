"""The rnnprof command."""
