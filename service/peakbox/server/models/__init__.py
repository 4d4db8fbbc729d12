"""The model repository, the registry of loaded models, and hot reload."""
