"""CPU inference, in the fastest configuration that matches the baseline's outputs."""
