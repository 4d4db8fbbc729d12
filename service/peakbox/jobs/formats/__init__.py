"""Registry of output formats. To add one, add a module, a FORMATS entry and a CLI choice."""

from pathlib import Path

from peakbox.errors import BadParameter
from peakbox.files import IMAGE_SUFFIXES
from peakbox.jobs.formats import coco, cvat, json_lists, label_studio, tables, voc, yolo
from peakbox.jobs.formats.base import DirectoryFormat, FileFormat
from peakbox.jobs.inputs import VIDEO_SUFFIXES

# Without --format, the first entry with the output's suffix is used.
FORMATS: dict[str, FileFormat | DirectoryFormat] = {
    "jsonl": FileFormat((".jsonl", ".ndjson"), write=None),
    "json": FileFormat((".json",), json_lists.write_records),
    "csv": FileFormat((".csv",), tables.write_csv),
    "parquet": FileFormat(
        (".parquet",), tables.write_parquet, check_dependencies=tables.import_pyarrow
    ),
    "coco": FileFormat((".json",), coco.write_dataset, is_annotation_format=True),
    "label-studio": FileFormat((".json",), label_studio.write_tasks, is_annotation_format=True),
    "cvat": FileFormat((".xml",), cvat.write_annotations, is_annotation_format=True),
    "voc": DirectoryFormat(".xml", voc.encode_labels),
    "yolo": DirectoryFormat(".txt", yolo.encode_labels, yolo.build_class_files),
    "ultralytics": DirectoryFormat(
        ".txt", yolo.encode_training_labels, yolo.build_dataset_files, "labels", "images"
    ),
}

# Suffixes that imply a content type, unlike .txt, .log or .out.
_TYPED_SUFFIXES = (
    {
        suffix
        for spec in FORMATS.values()
        if isinstance(spec, FileFormat)
        for suffix in spec.suffixes
    }
    | {".tsv", ".xls", ".xlsx", ".ods", ".yaml", ".yml", ".html", ".pdf", ".db", ".sqlite"}
    | {".zip", ".gz", ".bz2", ".xz", ".zst", ".tar", ".pkl", ".npy", ".npz", ".feather", ".arrow"}
    | IMAGE_SUFFIXES
    | VIDEO_SUFFIXES
)


def choose_format(output: Path, requested: str | None) -> str:
    """Return the format of a new output, which must be consistent with its suffix."""
    suffix = output.suffix.lower()
    if suffix not in _TYPED_SUFFIXES:
        return requested or "jsonl"
    candidates = [
        name
        for name, spec in FORMATS.items()
        if isinstance(spec, FileFormat) and suffix in spec.suffixes
    ]
    if requested is None and not candidates:
        raise BadParameter(
            f"Unsupported output suffix {suffix}: -o takes .jsonl, .json, .csv, .parquet or .xml. "
            "For images or a video, use --draw."
        )
    if requested is not None and requested not in candidates:
        format = FORMATS[requested]
        kind = f"a {format.suffixes[0]} file" if isinstance(format, FileFormat) else "a directory"
        raise BadParameter(f"--format {requested} writes {kind}, so -o cannot end in {suffix}.")
    return requested or candidates[0]
