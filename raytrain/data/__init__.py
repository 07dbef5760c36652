"""Sources of samples, the token cache, and the global batch of each step."""
