"""Finds padding that changes a model's results: by re-runs in the child, and in a loss that the run itself showed."""
