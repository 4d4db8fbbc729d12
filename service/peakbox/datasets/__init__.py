"""Readers for annotated datasets in the formats that annotation tools export."""

from peakbox.datasets.dataset import Box, Dataset, Sample, ValidationIssue
from peakbox.datasets.reading import read_dataset
from peakbox.datasets.splits import SplitNotFoundError

__all__ = ["Box", "Dataset", "Sample", "SplitNotFoundError", "ValidationIssue", "read_dataset"]
