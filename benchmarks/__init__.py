"""Benchmarks, run by `make bench` and `make gpu-check`."""
