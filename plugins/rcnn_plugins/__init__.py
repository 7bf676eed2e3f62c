"""Triton kernels for the three detection ops, and the ahead-of-time TensorRT plugins made from them.

Each op has a file of kernels, and a file that describes one plugin a kernel and chains them. That description
serves TensorRT (`registry`) and PyTorch (`eager`) alike. Triton loads with the ops, not with this package.
"""

import math

NAMESPACE = "deploy_rcnn"
OLDEST_CAPABILITY = 75  # compute capability, times ten

EMPTY = -3.4028234663852886e38
"""The score of a slot that holds no box: the lowest finite float32."""

MAX_LOG_SCALE = math.log(1000 / 16)
"""The clamp on the width and height deltas."""
