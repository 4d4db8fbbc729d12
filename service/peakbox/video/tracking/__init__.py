"""Multi-object tracking and counting."""
