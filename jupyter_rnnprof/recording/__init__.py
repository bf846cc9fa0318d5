"""Recordings: layers' real tensors, stored to be inspected and replayed elsewhere.

This is the only package that writes tensors' values to a file. Reading one needs no torch.
"""
