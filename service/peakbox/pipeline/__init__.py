"""The stages through which `LoadedModel` passes an image."""
