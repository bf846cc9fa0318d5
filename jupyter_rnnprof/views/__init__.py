"""Results in; text, figures and tables out.

A view only reads: it measures nothing, and needs no torch. ``text`` needs no Jupyter either.
"""
