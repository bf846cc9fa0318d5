"""The magic, the panel widget and the notebook exporter."""
