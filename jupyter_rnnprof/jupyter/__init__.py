"""The ``%%rnnprof`` magic, and the server endpoint behind the labextension.

It reaches a run through ``api`` and ``session`` only. No failure in here may fail the user's cell.
"""
