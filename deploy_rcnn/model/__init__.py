"""The Faster R-CNN in PyTorch, its checkpoint file, and its backend."""
