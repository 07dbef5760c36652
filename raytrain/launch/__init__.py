"""All that touches Ray: the cluster, the TorchTrainer job, and its restarts."""
