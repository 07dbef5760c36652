"""What one would run instead of raytrain."""
