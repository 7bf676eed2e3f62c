"""Benchmarks against peers, and the GPU check. Run each from the checkout, as `python -m tools.NAME`."""
