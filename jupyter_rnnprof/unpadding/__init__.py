"""``unpad``: runs an unchanged model on trimmed groups of a batch's rows, once a child has shown that to be exact.

Like ``speedup``, it changes a user's model only when asked, and works without a profile.
"""
