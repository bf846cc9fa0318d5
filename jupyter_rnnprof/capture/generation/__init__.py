"""Recognises a generating loop, and files its turns with each row's own end. Start at ``finder``.

It goes by what the loop does with its tensors, and knows no library.
"""
