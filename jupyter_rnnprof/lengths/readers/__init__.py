"""Finds the lengths in users' files and data sets.

It only reads, never runs what a file holds, and refuses a reading that is in doubt.
"""
