"""An experiment with a `sweep` section: its space, how it is read and checked, and the experiments of its trials."""
