"""Plain values that describe one profiled run, and their versioned JSON."""
