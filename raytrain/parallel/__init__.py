"""The device mesh, and data, sharded, tensor and pipeline parallelism applied to a plain module."""
