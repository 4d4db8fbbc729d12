"""`peakbox pull`."""

import difflib
from typing import Annotated

import typer

from peakbox.cli.export import require_export_extra, run_export
from peakbox.cli.output import print_message
from peakbox.errors import BadParameter, ModelError
from peakbox.store.locate import SHIPPED_DIRECTORY, SHIPPED_MODELS, get_pulled_model_path
from peakbox.store.zoo import ZOO, describe_legacy_defect


def pull(
    name: Annotated[str | None, typer.Argument(help="Model name. Omit it to list them.")] = None,
) -> None:
    """Download a published model, and store it as a model file under PEAKBOX_HOME.

    Every model except the default one is exported locally, which needs the `export` extra.
    PEAKBOX_MIRROR names a directory or URL to download from instead of the publishers.
    """
    if name is None:
        print(_format_model_list())
        print_message(f"These come with Peakbox, and need no pulling: {', '.join(SHIPPED_MODELS)}.")
        return
    if name in SHIPPED_MODELS:
        print_message(f"{name} comes with Peakbox, at {SHIPPED_MODELS[name]}.")
        return
    if name not in ZOO:
        raise BadParameter(f"There is no model {name} to pull. {_suggest_model_name(name)}")
    if defect := find_pulled_model_defect(name):
        print_message(f"{defect} It stays until a new one is ready to replace it.")
    elif get_pulled_model_path(name).is_file():
        print_message(
            f"{name} is already at {get_pulled_model_path(name)}. Delete it to pull it again."
        )
        return
    from peakbox.engine.devices import get_installed_extra

    entry, output_path = ZOO[name], get_pulled_model_path(name)
    if entry.template:
        get_installed_extra()
    else:
        require_export_extra(f"Pulling {name}")
    print_message(
        f"Pulling {entry.repository or name} ({entry.megabytes:g} MB, {entry.license}), once."
    )
    if entry.template:
        from peakbox.store.downloads import fetch_files
        from peakbox.store.template import fill_template

        fill_template(SHIPPED_DIRECTORY / entry.template, fetch_files(entry)[0], output_path)
        print_message(
            f"Wrote {output_path} ({output_path.stat().st_size / 1e6:.1f} MB).", style="green"
        )
    else:
        from peakbox.store.overwrite import is_replaceable
        from peakbox_export.load import load_zoo_entry
        from peakbox_export.options import ExportOptions

        loaded = load_zoo_entry(entry)
        if is_replaceable(output_path, loaded.sha256):
            run_export(loaded, ExportOptions(), output_path)
        else:  # without a published hash, only the download can show this
            print_message(f"{output_path} has other weights than {name}, so it is kept.")


def find_pulled_model_defect(name: str) -> str | None:
    """Return the known defect of the stored copy of zoo entry `name`, if it has one."""
    if not ZOO[name].legacy_defect or not get_pulled_model_path(name).is_file():
        return None
    from peakbox.store.model_file import read_model_file

    try:
        return describe_legacy_defect(name, read_model_file(get_pulled_model_path(name)).card)
    except ModelError:  # the error is reported when the model is loaded
        return None


def _format_model_list() -> str:
    rows = [["name", "family", "published", "input", "download", "licence", ""]]
    for name, entry in ZOO.items():
        size, download = f"{entry.width}x{entry.height}", f"{entry.megabytes:g} MB"
        state = "pulled" if get_pulled_model_path(name).is_file() else ""
        if find_pulled_model_defect(name):
            state = "outdated: pull it again"
        rows.append([name, entry.family, entry.accuracy, size, download, entry.license, state])
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)


def _suggest_model_name(name: str) -> str:
    matches = [key for key in ZOO if name.lower().replace("_", "-") in key]
    matches = matches or difflib.get_close_matches(name, ZOO, n=1)
    return (
        f"Did you mean {' or '.join(matches)}?" if matches else "`peakbox pull` lists the models."
    )
