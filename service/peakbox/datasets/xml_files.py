"""Reading XML label files."""

import math
import re
from pathlib import Path
from xml.etree import ElementTree
from xml.etree.ElementTree import Element

_DECLARATION = re.compile(rb"""<\?xml[^>]*\sencoding\s*=\s*["']([\w.-]+)["']""")
_AMBIGUOUS_COMMA = re.compile(r"[1-9]\d?,\d{3}")  # no image is 100,000 pixels wide


def read_xml(file: Path, max_bytes: int) -> Element:
    """Parse `file`, with lowercase tags and no namespaces. Raise ValueError if invalid."""
    try:
        if file.stat().st_size > max_bytes:
            raise ValueError(f"the file exceeds the limit of {max_bytes:,} bytes")
        data = file.read_bytes().lstrip()
        # The parser does not support multibyte encodings such as GB2312 and Shift JIS.
        declared = _DECLARATION.match(data)
        root = ElementTree.fromstring(data.decode(declared[1].decode()) if declared else data)
    except (OSError, LookupError, ElementTree.ParseError) as error:
        raise ValueError(str(error)) from error
    for element in root.iter():
        element.tag = element.tag.rpartition("}")[2].lower()
    return root


def parse_number(text: str | None, name: str) -> float:
    text = (text or "").strip()
    if _AMBIGUOUS_COMMA.fullmatch(text):
        raise ValueError(f"{name} is {text!r}, whose comma may mark thousands or decimals")
    try:
        if math.isfinite(value := float(text.replace(",", "."))):
            return value
    except ValueError:
        pass
    raise ValueError(f"{name} is {text[:40]!r}, not a number")
