"""Writing ONNX: a small builder, and the three detection ops in standard operators and in static ones."""
