"""Timed re-runs within a budget: ``compare``, ``calibrate`` and ``measure``. The other modules are their parts.

It runs private copies only: the whole model through ``rerun``, and stock layers rebuilt from their weights.
"""
