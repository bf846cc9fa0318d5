"""Works out the real lengths of a batch from whatever evidence a call offers. Start at ``evidence``.

It only reads the call's arguments. Where the evidence is missing or in conflict, the lengths stay unknown.
"""
