"""Follows the positions of a model's outputs through the cell's own operators, to the loss or pooling that ends them.

It only reads the user's tensors. Call it with no mode on.
"""
