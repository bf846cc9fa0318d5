"""What to do: the options, the code that applies each, and the verdict that ranks them.

It reads a result and its predictions: it runs no model, and needs no torch.
"""
