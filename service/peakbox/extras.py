"""Errors for a missing extra, with the command that installs it into this environment."""

import json
import shlex
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from importlib import metadata
from importlib.util import find_spec
from urllib.parse import urlsplit
from urllib.request import url2pathname

from peakbox.errors import SetupError


def format_install_command(*extras: str) -> str:
    """Return the shell command that installs `extras` from Peakbox's original source."""
    if find_spec("pip") is None:  # as in an environment that uv created
        installer = ["uv", "pip", "install", "--python", sys.executable]
    else:
        installer = [sys.executable, "-m", "pip", "install"]
    return shlex.join([*installer, *_format_requirement(f"[{','.join(extras)}]")])


def build_missing_extra_error(feature: str, packages: str, extras: Sequence[str]) -> SetupError:
    """Build the error for `feature`, which needs `packages` from the last of `extras`."""
    alternative = " (for CUDA, `gpu` in place of `cpu`)" if "cpu" in extras else ""
    return SetupError(
        f"{feature} needs {packages}. Install Peakbox's `{extras[-1]}` extra{alternative}:\n"
        f"  {format_install_command(*extras)}"
    )


@contextmanager
def translate_import_errors(feature: str, *extras: str) -> Iterator[None]:
    """Raise a `SetupError` for a third-party package that is absent. Also usable as a decorator."""
    try:
        yield
    except ModuleNotFoundError as error:
        package = (error.name or "peakbox").partition(".")[0]
        if package.startswith("peakbox") or package in sys.stdlib_module_names:
            raise
        raise build_missing_extra_error(feature, package, extras) from error


def _format_requirement(suffix: str) -> list[str]:
    """Return pip's arguments for the source recorded in direct_url.json (PEP 610)."""
    distribution = next(iter(metadata.distributions(name="peakbox")), None)
    if distribution is None:  # a checkout on PYTHONPATH
        return [f".{suffix}"]
    origin = json.loads(distribution.read_text("direct_url.json") or "{}")
    if not origin:
        return [f"peakbox{suffix}=={distribution.version}"]
    url = origin["url"]
    if origin.get("dir_info", {}).get("editable"):
        return ["--editable", url2pathname(urlsplit(url).path) + suffix]
    if repository := origin.get("vcs_info"):
        url = f"{repository['vcs']}+{url}@{repository['commit_id']}"
    return [f"peakbox{suffix} @ {url}"]
