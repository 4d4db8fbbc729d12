"""Self-contained HTML reports: a model's detection errors, and a comparison of models."""

from peakbox.evaluation.report.comparison import list_model_directories, write_comparison_report
from peakbox.evaluation.report.page import validate_report_directory, write_report

__all__ = [
    "list_model_directories",
    "validate_report_directory",
    "write_comparison_report",
    "write_report",
]
