"""Model files, and their lookup by name."""
