"""Import of third-party ONNX files, whose layout is inferred from their outputs."""
