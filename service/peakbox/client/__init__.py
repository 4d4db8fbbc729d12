"""Clients for a Peakbox server. They need no inference runtime."""
