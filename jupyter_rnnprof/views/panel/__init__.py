"""A run's panel: a module for each chart or table, and ``sections``, which puts them in their tabs.

Each is a function from a result to blocks.
"""
