"""The only code that calls the user's model again, and the child process in which it does. Start at ``child``.

What a ``forward`` does cannot be undone, so nothing here calls one in the user's process. It counts and times nothing.

A re-run can touch only the world outside the process: a file that ``forward`` opens by its name, or a server that it
connects to anew. A forked child has none of the user's other threads, so a ``forward`` that waits for one hangs there.
Each re-run starts from a fresh copy of the model, but globals and libraries' objects are not reset between re-runs.
"""
