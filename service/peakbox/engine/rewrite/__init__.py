"""Graph optimization passes, applied at load, that compute the same values faster on a CPU."""
