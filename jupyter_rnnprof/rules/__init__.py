"""What each operator and layer costs, and ``register_rule`` for users' own.

A rule is a pure function of one call's shapes. It keeps no state, and is applied by ``capture``.
"""
