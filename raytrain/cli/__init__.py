"""The `raytrain` command: arguments in, tables and progress out."""
