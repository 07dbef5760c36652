"""From what a user names to rows: finding files, and reading each format as a stream."""
