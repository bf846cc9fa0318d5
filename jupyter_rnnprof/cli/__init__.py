"""The ``rnnprof`` commands, a module each, and what runs a user's script as ``python`` would.

It reaches a run through ``api`` and ``session`` only. Each command imports no more than it needs.
"""
