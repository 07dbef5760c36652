"""Experiment files: their schema, how they are read, and what is said when they are wrong."""
