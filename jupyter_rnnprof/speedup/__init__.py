"""Fixes that remove padding waste."""
