"""The only code that calls the user's model again, and the child process in which it does. Start at ``child``.

What a ``forward`` does cannot be undone, so nothing here calls one in the user's process. It counts and times nothing.
"""
