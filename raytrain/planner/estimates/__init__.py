"""Memory and time without a run: a model's anatomy is measured once, and arithmetic spreads it over each layout."""
