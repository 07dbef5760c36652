"""All that touches Ray: the local cluster and the TorchTrainer job."""
