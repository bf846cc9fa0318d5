"""What each layer and operator costs."""
