"""What changed between two runs, which changes are noise, and limits on them for CI.

It reads two results and nothing else.
"""
