"""The layouts, by name."""

from peakbox_models.layouts import heatmaps, priors, pyramids, queries, yolo

# These layouts imply a default preprocessing, so they can be used for imported ONNX files.
_ONNX_LAYOUTS = [*yolo.LAYOUTS, *queries.EXPORT_LAYOUTS, *heatmaps.CENTER_LAYOUTS, priors.ULTRAFACE]
_MODULE_ONLY_LAYOUTS = [*heatmaps.KEYPOINT_LAYOUTS, *pyramids.LAYOUTS, priors.SSD, *queries.LAYOUTS]

FILE_LAYOUTS = {layout.name: layout for layout in _ONNX_LAYOUTS}
LAYOUTS = FILE_LAYOUTS | {layout.name: layout for layout in _MODULE_ONLY_LAYOUTS}
