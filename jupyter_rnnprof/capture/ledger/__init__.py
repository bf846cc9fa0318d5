"""What a run has shown so far: its steps, its calls in groups, its times, and samples to run again.

It grows only with the lengths kept, and keeps no autograd graph alive.
"""
