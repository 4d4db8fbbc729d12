"""Conversion of a PyTorch network to an ONNX graph, and simulation of reduced precision."""
