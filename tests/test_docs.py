"""The manual's links lead somewhere, and it names every flag and every field of a result."""

import dataclasses
import re
from pathlib import Path

import pytest

import fp8q
from fp8q._cli.commands import cli

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def prose(page):
    return re.sub(r"```.*?```", "", page.read_text(encoding="utf-8"), flags=re.DOTALL)


def links(page):
    """Each relative link's file and anchor."""
    for target in re.findall(r"\]\((?!https?:)([^)]+)\)", prose(page)):
        file, _, anchor = target.partition("#")
        yield (page.parent / file).resolve() if file else page, anchor


def anchors(page):
    """As GitHub makes them from the headings."""
    headings = re.findall(r"^#+ (.*)", prose(page), flags=re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_every_link_leads_to_a_file_and_a_heading(page):
    broken = [(file.name, at) for file, at in links(page) if not file.exists() or (at and at not in anchors(file))]
    assert broken == []


def test_the_readme_links_every_page():
    assert {page.resolve() for page in PAGES[1:]} <= {file for file, _ in links(PAGES[0])}


def test_the_page_of_commands_has_exactly_the_flags_that_exist():
    options = [option for command in (cli, *cli.commands.values()) for option in command.params]
    flags = {name for option in options for name in option.opts if name.startswith("--")} | {"--help"}
    assert set(re.findall(r"(?<=[` ])--[a-z][a-z-]*", prose(ROOT / "docs" / "commands.md"))) == flags


def test_the_page_of_results_has_every_field():
    rows = dict(re.findall(r"^\| `(\w+)` \| (.*)", prose(ROOT / "docs" / "python.md"), flags=re.MULTILINE))
    results = filter(dataclasses.is_dataclass, (getattr(fp8q, name) for name in fp8q.__all__ if name[0].isupper()))
    fields = [(result.__name__, field.name) for result in results for field in dataclasses.fields(result)]
    assert fields and [(result, name) for result, name in fields if f"`{name}`" not in rows[result]] == []
