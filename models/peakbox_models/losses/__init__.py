"""Training targets and losses shared between families."""
