"""Labelled images: one reader a format, all giving one `Dataset`."""

from deploy_rcnn.data.dataset import Dataset, Sample
from deploy_rcnn.data.layout import NoAnnotations, find_unlabelled, log_problems, read_dataset

__all__ = ["Dataset", "NoAnnotations", "Sample", "find_unlabelled", "log_problems", "read_dataset"]
