"""The What if tab: its sliders, and the charts that follow them. ``explorer`` puts them together.

It answers from ``predict``. Only the Measure button runs the model, through a function that it is given.
"""
