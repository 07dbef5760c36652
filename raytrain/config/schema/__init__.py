"""The keys of an experiment file. Each key's docstring is its description in the JSON Schema and the reference."""
