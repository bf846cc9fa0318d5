"""Cost and time under other lengths and batching. Start at ``what_if``.

It is arithmetic on a result's formulas and calibration: it runs no model, and needs no torch.
"""
