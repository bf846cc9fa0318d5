"""Runs captured calls again: cost probes, benchmarks and recordings."""
