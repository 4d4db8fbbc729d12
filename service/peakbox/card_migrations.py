"""Migrations that add, to the JSON of an old card, the fields that its format did not record."""

from typing import Any

# The (kind, count) of `cap` in formats 1 and 2, by architecture, or else by family.
_CANDIDATE_LIMITS = {
    # These graphs have 100, 20 and 40 keypoints, many of which stay ungrouped in a crowded image.
    "cornernet": ("points", 25),
    "cornernet_squeeze": ("points", 15),
    "extremenet": ("points", 30),
    # These keep 100 rows of their 300 queries. Other DETRs keep one row per query.
    "conditional_detr": ("queries", 300),
    "dab-detr": ("queries", 300),
    "deformable_detr": ("queries", 300),
    "fcos": ("rows", 1000),
    "foveabox": ("rows", 1000),
    "retinanet": ("rows", 1000),
    "ssd300": ("class", 200),
    "tv_ssd300": ("class", 400),
    "tv_ssdlite320": ("class", 300),
}


def migrate_card(fields: dict[str, Any]) -> dict[str, Any]:
    """Return the unvalidated `fields`, completed. `format` stays that of the file."""
    if fields.get("format") in (1, 2) and fields.get("cap") is None:
        return fields | {"cap": _infer_candidate_limit(fields)}
    return fields


def _infer_candidate_limit(fields: dict[str, Any]) -> dict[str, Any] | None:
    architecture, family = str(fields.get("architecture")), str(fields.get("family"))
    if limit := _CANDIDATE_LIMITS.get(architecture) or _CANDIDATE_LIMITS.get(family):
        kind, count = limit
        pass_count = 2 if fields.get("flip") else 1  # the limit applies to each pass
        return {"kind": kind, "count": pass_count * count}
    if architecture == "mmdet_yolov3_d53":  # it selects by class probability, without objectness
        return {"kind": "rows", "count": fields.get("top_k", 1), "ignores_score": True}
    if family == "detr":
        return {"kind": "queries", "count": fields.get("top_k", 1)}
    return None
