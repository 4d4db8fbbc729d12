"""Post-training int8 quantization, in the QDQ format that ONNX Runtime and OpenVINO run."""
