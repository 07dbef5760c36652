"""A sweep's folder: a run folder whose `trials/` are run folders. All that a sweep knows is read back from them."""
