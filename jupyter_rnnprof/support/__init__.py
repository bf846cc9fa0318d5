"""What every other package needs: errors, files, number formats, clocks, and torch's private APIs.

It imports no other package. Only ``clocks``, ``nesting`` and ``torch_internals`` load torch.
"""
