"""Rewrites constraints.txt with the newest allowed versions: python -m scripts.pin VENV."""

import sys
import tempfile
from pathlib import Path

from scripts.install import TOOLKITS, create_venv
from scripts.uv_runner import CONSTRAINTS, ROOT, UvRunner

HEADER = "# The versions that `make install` and CI use. `make constraints` rewrites this file."


def resolve_pins(uv: UvRunner, *arguments: object) -> list[str]:
    with tempfile.TemporaryDirectory() as directory:
        output = Path(directory, "pins.txt")
        options = ("--quiet", "--no-header", "--no-annotate", "--python", sys.executable)
        uv.run_pip("compile", *options, "--output-file", output, *arguments)
        return output.read_text().splitlines()


def main() -> None:
    venv = Path(sys.argv[1])
    create_venv(venv)
    uv = UvRunner(venv)
    # Nothing is installed, so the two ONNX Runtime extras can be resolved together.
    pins = resolve_pins(uv, "--all-extras", ROOT / "pyproject.toml")
    with tempfile.NamedTemporaryFile("w", suffix=".in") as toolkits:
        print(*TOOLKITS, sep="\n", file=toolkits, flush=True)
        pins += resolve_pins(uv, "--no-deps", toolkits.name)
    CONSTRAINTS.write_text("\n".join([HEADER, *sorted(pins), ""]))


if __name__ == "__main__":
    main()
