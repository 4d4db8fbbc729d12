"""Loading of a user's or a published checkpoint into a PyTorch network."""
