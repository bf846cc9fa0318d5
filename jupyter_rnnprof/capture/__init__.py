"""Watches one run without changing it, and fills a ledger. Start at ``watcher``.

It runs inside the user's loop, so it must be quick, write to no tensor of theirs, and never raise. It calls no model.
"""
