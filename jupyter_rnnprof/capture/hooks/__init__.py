"""The module hooks and torch modes that see each call, and count its MACs forward and backward.

They report to an ``Observer`` and keep nothing of a run themselves, so probes use them too.
"""
