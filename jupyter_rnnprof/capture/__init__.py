"""Watches one run without changing it."""
