"""Decoders for external networks, of which only the outputs are known."""
