"""Video decoding and encoding, cameras, tracking and counting. PyAV is imported lazily."""
