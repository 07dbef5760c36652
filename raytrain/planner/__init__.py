"""From an experiment and the resources at hand to a plan."""
