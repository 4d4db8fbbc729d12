"""Collectors of public names, as the lines of `tests/stored/public-names-*.txt`."""

import importlib
import inspect
import re
from typing import Literal, Unpack, get_args, get_origin

import typer
from annotationlib import Format
from prometheus_client.parser import text_string_to_metric_families
from pydantic import BaseModel

_PYTHON_EXPORTS = {
    "peakbox": None,  # everything in __all__
    "peakbox.card": ["Resize"],
    "peakbox_export": None,
}


def list_cli_names():
    from peakbox.cli import app

    root = typer.main.get_command(app)
    for command_name, command in {"peakbox": root, **root.commands}.items():
        for parameter in command.params:
            if parameter.param_type_name != "option":
                continue
            for option in (*parameter.opts, *parameter.secondary_opts):
                yield f"cli {command_name} {option}"
            for choice in _list_choices(parameter.type_descriptor.annotation):
                yield f"cli {command_name} {parameter.opts[0]}={choice}"
        yield from (f"cli {command_name} ${p.envvar}" for p in command.params if p.envvar)


def _list_choices(annotation):
    if get_origin(annotation) is Literal:
        return get_args(annotation)
    return [choice for argument in get_args(annotation) for choice in _list_choices(argument)]


def list_environment_variables(repository):
    """Yield the variables that the source or the Compose files name literally."""
    for pattern in ("service/**/*.py", "export/**/*.py", "docker-compose*.yml"):
        for path in repository.glob(pattern):
            yield from (f"env {name}" for name in re.findall(r"PEAKBOX_\w+", path.read_text()))


def list_http_names(app):
    """Yield the routes of the FastAPI `app`, with their parameters and JSON fields."""
    for route in app.routes:
        yield from (f"http {method} {route.path}" for method in getattr(route, "methods", ()))
    document = app.openapi()
    for path, operations in document["paths"].items():
        for method, operation in operations.items():
            prefix = f"http {method.upper()} {path}"
            for parameter in operation.get("parameters", ()):
                yield f"{prefix} {parameter['in']}:{parameter['name']}"
            bodies = [("request", operation.get("requestBody", {}))]
            for status, response in operation["responses"].items():
                bodies.append(("response" if status == "200" else "error", response))
            for role, body in bodies:
                for content in body.get("content", {}).values():
                    for field in _list_schema_fields(content.get("schema", {}), document):
                        yield f"{prefix} {role}:{field}"


def _list_schema_fields(schema, document):
    """Yield dotted field paths. Component names are internal, so references are resolved."""
    if "$ref" in schema:
        schema = document["components"]["schemas"][schema["$ref"].rpartition("/")[2]]
    for name, field_schema in schema.get("properties", {}).items():
        yield name
        yield from (f"{name}.{field}" for field in _list_schema_fields(field_schema, document))
    for subschema in (*schema.get("anyOf", ()), *schema.get("oneOf", ()), schema.get("items")):
        if subschema:
            yield from _list_schema_fields(subschema, document)


def list_metric_names(exposition):
    for family in text_string_to_metric_families(exposition):
        if family.name.startswith("peakbox_"):
            prefix = f"metric {family.name} {family.type}"
            yield prefix
            yield from (f"{prefix} {label}" for sample in family.samples for label in sample.labels)


def list_python_names():
    from peakbox import errors

    for name, value in vars(errors).items():
        if inspect.isclass(value) and issubclass(value, errors.PeakboxError):
            yield f"python peakbox.errors.{name}"
    for module_name, names in _PYTHON_EXPORTS.items():
        module = importlib.import_module(module_name)
        for name in names or module.__all__:
            yield from _list_members(f"python {module_name}.{name}", getattr(module, name))


def _list_members(prefix, value):
    yield prefix
    if inspect.isfunction(value):
        for parameter in inspect.signature(
            value, annotation_format=Format.FORWARDREF
        ).parameters.values():
            if get_origin(parameter.annotation) is Unpack:
                (keywords,) = get_args(parameter.annotation)
                names = keywords.__required_keys__ | keywords.__optional_keys__
                yield from (f"{prefix}({name}=)" for name in names)
            elif parameter.name != "self" and parameter.kind != parameter.VAR_KEYWORD:
                yield f"{prefix}({parameter.name}=)"
    elif inspect.isclass(value):
        is_model = issubclass(value, BaseModel)
        if is_model:
            yield from (f"{prefix}.{name}" for name in value.model_fields)
        elif inspect.isfunction(value.__init__):
            yield from _list_members(prefix, value.__init__)
        for name in set(dir(value)) - set(dir(BaseModel if is_model else Exception)):
            if not name.startswith("_") or name == "__call__":
                yield from _list_members(f"{prefix}.{name}", inspect.getattr_static(value, name))
