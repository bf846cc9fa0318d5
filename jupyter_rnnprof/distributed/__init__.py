"""Many ranks: which one this process is, merging their profiles, which are slow, and their waiting.

It reads the launcher's variables and the ranks' files, and never joins a collective.
"""
