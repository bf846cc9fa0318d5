"""Gives each module and weight the name that its user knows.

It reads the running frames' variables, and holds modules only weakly.
"""
