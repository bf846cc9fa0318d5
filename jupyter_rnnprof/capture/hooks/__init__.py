"""The module hooks and torch modes that see each call, and count its MACs forward and backward.

They report to an ``Observer`` and keep nothing of a run themselves, so probes use them too.

Every call is looked at in every step, since experts and LayerDrop do different work on inputs of one shape. The cost of
watching therefore goes with the number of calls, and not with their size.
"""
