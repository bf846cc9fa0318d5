"""The only code that calls the user's model again: its private copy, its arguments at other lengths, and the sandbox.

It must leave the user's tensors, Python state and random generators as they were. It counts and times nothing.
"""
