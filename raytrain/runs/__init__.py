"""The run folder, and the trackers that mirror it."""
