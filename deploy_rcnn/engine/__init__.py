"""From an ONNX file to a TensorRT engine, with no PyTorch."""
