"""Turns a ledger into a result: each layer's useful MACs, formulas and memory. Start at ``assemble``.

It probes the model through ``rerun``, and only counts: timing is for ``benchmark``.
"""
