"""Autotuning: selects the fastest configuration that matches a baseline, on any device."""

# Part of every cache key, with the versions of Peakbox and the runtimes. Increment it when a pass,
# a candidate configuration or a cached file's format changes between two releases.
CACHE_VERSION = 3
