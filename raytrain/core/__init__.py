"""What the layers above share: errors, storage, devices, events and the description of a model."""
