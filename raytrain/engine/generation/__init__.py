"""Batched generation on the training layout."""
