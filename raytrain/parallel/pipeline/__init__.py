"""Pipeline parallelism: cutting a model into stages, and running them on different ranks."""
