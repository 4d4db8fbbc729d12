"""Decoding steps shared between families."""
