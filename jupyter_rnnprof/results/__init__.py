"""The frozen values that describe one run, and their versioned JSON.

They hold shapes, lengths and figures, never a tensor, and need no torch. A change to a stored field is a new format
version: ``storage.py`` has the steps.
"""
