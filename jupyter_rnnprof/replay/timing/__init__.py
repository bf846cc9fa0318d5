"""Timing replays within a budget: the parts behind ``compare``, ``calibrate`` and ``measure``."""
