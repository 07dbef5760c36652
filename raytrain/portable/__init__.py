"""Predicting with a trained model. This travels with a registered one, so it imports nothing else of raytrain."""
