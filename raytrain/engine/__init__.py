"""One rank's training. It needs an initialised process group, and nothing of Ray."""
