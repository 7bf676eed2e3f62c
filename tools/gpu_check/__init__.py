"""`make gpu-check`: every GPU test and benchmark. With no GPU it rehearses them on the CPU, at a small size."""
