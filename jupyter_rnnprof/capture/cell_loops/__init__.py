"""Finds the Python loops over RNN cells that a fused layer could replace.

It keeps the shapes of a turn's tensors, and never a tensor.
"""
