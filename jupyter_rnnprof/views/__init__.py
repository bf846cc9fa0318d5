"""Records in; text, charts and pages out."""
