"""Verify the CUDA engine's outputs, and measure its speed against peers, on this machine's GPUs.

Each stage runs in its own process and writes its results incrementally, and a failure does not stop
the run. `--device cpu` is a dry run through the same buffered engine.
docs/contributing/gpu-check.md describes the stages.
"""
