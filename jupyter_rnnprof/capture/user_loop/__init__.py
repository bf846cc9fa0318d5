"""Reads the user's code around the model: what feeds it, and by which names.

It reads variables, source and the first batches. It runs none of the user's code, and keeps only names and numbers.
"""
