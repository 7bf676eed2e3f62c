"""Running a model: the backend interface, ONNX Runtime and TensorRT behind it, and the pipeline in front."""
