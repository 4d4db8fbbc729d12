"""Consistency of the manual's links and quoted messages with the repository."""

import ast
import re

import pytest

from tests.support.shared import REPOSITORY

PAGES = [
    REPOSITORY / "README.md",
    REPOSITORY / "CHANGELOG.md",
    *sorted(REPOSITORY.glob("docs/**/*.md")),
]


def read_prose(page):
    return re.sub(r"(?s)```.*?```", "", page.read_text())


def list_anchors(page):
    headings = re.findall(r"(?m)^#+ (.*)", read_prose(page))
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_relative_links_resolve(page):
    broken = []
    for link in re.findall(r"\]\((?!https?:)([^)]+)\)", read_prose(page)):
        name, _, anchor = link.partition("#")
        target = page.parent / name if name else page
        if not target.exists() or (anchor and anchor not in list_anchors(target)):
            broken.append(link)
    assert broken == []


def test_readme_links_every_page():
    readme = PAGES[0].read_text()
    paths = [page.relative_to(REPOSITORY) for page in PAGES[2:]]
    assert [path for path in paths if f"({path})" not in readme] == []


def test_troubleshooting_messages_exist_in_source():
    sources = [*REPOSITORY.glob("service/**/*.py"), *REPOSITORY.glob("export/**/*.py")]
    nodes = [node for source in sources for node in ast.walk(ast.parse(source.read_text()))]
    string_literals = "\n".join(str(node.value) for node in nodes if isinstance(node, ast.Constant))
    page = (REPOSITORY / "docs/troubleshooting.md").read_text()
    first_column = "\n".join(re.findall(r"(?m)^\| ([^|]+)", page))
    quoted_messages = re.findall(r"`([^`]+)`", first_column)
    assert len(quoted_messages) > 20
    assert [message for message in quoted_messages if message not in string_literals] == []
