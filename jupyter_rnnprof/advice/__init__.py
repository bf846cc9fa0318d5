"""Turns records into answers: what-if, the verdict, diffs."""
