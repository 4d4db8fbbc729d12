"""Inference in an engine process, for workers that decode images in their own processes.

A worker opens a `connection` for each model to each engine's `server`. Pixels and candidates pass
through `shared_memory`, which a GPU reads directly; the socket carries only `messages`.
"""
