"""Query string parsing for the detect routes.

FastAPI's parsing was over half of its per-request overhead. Clients repeat one query, so it is
cached.
"""

from functools import lru_cache
from typing import Any

from pydantic import Field, ValidationError
from starlette.datastructures import QueryParams

from peakbox.errors import BadParameter, format_validation_error
from peakbox.results import Options

_REPEATABLE_NAMES = {"classes", "class_ids", "class_min_scores"}


class DetectQuery(Options):
    model: str | None = Field(None, description="Required with several models and no default.")
    revision: str | None = Field(None, description="Fail with 409 unless this revision answers.")


@lru_cache(maxsize=64)
def parse_query(query_string: bytes) -> DetectQuery:
    return parse_query_as(DetectQuery, query_string)


def parse_query_as[Query: DetectQuery](query_type: type[Query], query_string: bytes) -> Query:
    parameters = QueryParams(query_string)
    if unknown := [name for name in parameters if name not in query_type.model_fields]:
        valid_names = ", ".join(query_type.model_fields)
        raise BadParameter(f"Unknown parameter {unknown[0][:80]!r}. Expected: {valid_names}.")
    return validate_parameters(query_type, parameters)


def validate_parameters[Query: DetectQuery](
    query_type: type[Query], parameters: QueryParams
) -> Query:
    """Validate the parameters that `query_type` has, and ignore the others."""
    for name in query_type.model_fields.keys() - _REPEATABLE_NAMES:
        if len(set(parameters.getlist(name)) - {""}) > 1:
            raise BadParameter(f"{name} is given with several values, and takes only one.")
    # Forms send "" for an empty input.
    fields = {
        name: value
        for name, value in parameters.multi_items()
        if value and name in query_type.model_fields
    }
    # Repeated, it has the meaning of one comma-separated list.
    fields["class_min_scores"] = ",".join(filter(None, parameters.getlist("class_min_scores")))
    list_fields = {name: parameters.getlist(name) for name in ("classes", "class_ids")}
    try:
        return query_type.model_validate(fields | list_fields)
    except ValidationError as error:
        raise BadParameter(f"{format_validation_error(error)}.") from None


def build_openapi_parameters(query_type: type[DetectQuery]) -> list[dict[str, Any]]:
    return [
        {"name": name, "in": "query", "description": schema["description"], "schema": schema}
        for name, schema in query_type.model_json_schema()["properties"].items()
    ]
