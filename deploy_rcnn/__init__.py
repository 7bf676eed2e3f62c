"""Train a Faster R-CNN, export it to ONNX, build a TensorRT engine, and prove that they agree."""
