"""One reader per image format. Each returns the raw samples, without conversion."""
