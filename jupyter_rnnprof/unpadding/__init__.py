"""``unpad``: runs an unchanged model on trimmed groups of a batch's rows, once a child has shown that to be exact.

Like ``speedup``, it changes a user's model only when asked, and works without a profile.

Within a group, position-wise layers get the real positions alone. What remains is attention on each group's padding,
the copies around those layers, and for each group one more pass over the weights and one more dense gradient of the
embedding. So a model that is too small to repay a second call is left whole.
"""
