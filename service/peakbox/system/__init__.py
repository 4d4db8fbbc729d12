"""The cores and memory that this process may use."""
