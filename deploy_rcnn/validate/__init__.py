"""Judging a model: COCO metrics against labels, and parity against another form of it."""
