"""Sequence-length distributions, their files, and batching policies."""
