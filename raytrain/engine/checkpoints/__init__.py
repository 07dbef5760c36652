"""Saving and restoring a training. Everything is named after the unwrapped model, with no trace of the layout."""
