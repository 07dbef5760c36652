"""The device mesh, and data and pipeline parallelism applied to a plain module."""
