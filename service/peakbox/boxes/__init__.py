"""Postprocessing: from the graph's candidate boxes to an image's detections."""
