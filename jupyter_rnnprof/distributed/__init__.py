"""Many ranks: which one this process is, merging their profiles, and their waiting for each other.

It reads the launcher's variables and the ranks' files, and never joins a collective.
"""
