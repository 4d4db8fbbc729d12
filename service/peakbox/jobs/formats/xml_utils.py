"""XML construction and serialization with escaping of user-supplied text."""

import os
import re
from urllib.parse import quote
from xml.etree.ElementTree import Element, SubElement, indent, tostring

_INVALID_XML_CHARACTERS = re.compile("[\x00-\x08\x0b\x0c\x0e-\x1f\ud800-\udfff\ufffe\uffff]")


def encode_file_name(name: str) -> str:
    """Percent-encode what XML cannot contain, so that distinct names stay distinct."""
    return _INVALID_XML_CHARACTERS.sub(lambda match: quote(os.fsencode(match[0])), name)


def add_element(parent: Element | None, tag: str, **children: object) -> Element:
    """Create an element under `parent`, with a text child for each keyword argument."""
    element = Element(tag) if parent is None else SubElement(parent, tag)
    for name, value in children.items():
        SubElement(element, name).text = str(value)
    return element


def create_element(tag: str, **attributes: object) -> Element:
    return Element(tag, {name: str(value) for name, value in attributes.items()})


def serialize_element(element: Element) -> bytes:
    indent(element)
    return (
        _INVALID_XML_CHARACTERS.sub("\ufffd", tostring(element, encoding="unicode")).encode()
        + b"\n"
    )
