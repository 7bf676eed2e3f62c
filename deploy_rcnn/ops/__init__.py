"""Box arithmetic, anchors, and the three detection ops. Each op is one `torch.library` op, and one ONNX node."""
