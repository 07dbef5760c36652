"""Sweeps. Tune's searchers choose the values and its schedulers stop trials, and the driver runs the trials itself.

A `Tuner` would kill a trial where raytrain saves it, could not count the resources that a trial's `TorchTrainer` takes,
and resumes only from a pickle, to the same number of samples.
"""
