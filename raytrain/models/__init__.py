"""Plain modules that know nothing of parallelism, and the blueprints that describe them."""
