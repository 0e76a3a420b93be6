"""docs/api.md lists exactly what is public, and the docs' links lead somewhere."""

import importlib
import re
from collections import defaultdict

import pytest
from harness import TESTS, command

import whynan

ROOT = TESTS.parent
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]


def listed(heading):
    """The names in the second column of that section's table, by those in its first."""
    section = (ROOT / "docs/api.md").read_text().split(f"## {heading}\n")[1].split("\n## ")[0]
    rows = defaultdict(set)
    for key, names in re.findall(r"^\| \[?`([^`]+)`[^|]*\|([^|]*)", section, re.M):
        rows[key] |= set(re.findall(r"`([^`]+)`", names))
    return rows


def test_the_commands():
    commands = command("--help").stdout.split("Subcommands:\n")[1].split("\n\n")[0]
    assert set(re.findall(r"^  (\w+)", commands, re.M)) == set(listed("Commands"))


@pytest.mark.parametrize(("name", "flags"), listed("Commands").items())
def test_a_commands_help_has_its_flags_and_an_example(name, flags):
    outcome = command(name, "--help")
    spellings = ",".join(re.findall(r"^  (-[-\w,]+)", outcome.stdout, re.M))
    assert (outcome.status, set(spellings.split(","))) == (0, flags | {"-h", "--help"})
    assert re.search(rf"^Examples?:\n  whynan {name}\b", outcome.stdout, re.M)


def test_the_version():
    assert command("--version").stdout == f"whynan {whynan.__version__}\n"
    assert f'version = "{whynan.__version__}"' in (ROOT / "pyproject.toml").read_text()


def test_a_missing_command_is_met_with_help():
    alone, script = command(), command("train.py")
    assert (alone.status, script.status) == (2, 2)
    assert "Subcommands:" in alone.stderr and "whynan run train.py" in script.stderr


@pytest.mark.parametrize(("module", "names"), listed("Python").items())
def test_python_names(module, names):
    assert set(importlib.import_module(module).__all__) == names


def test_headers():
    installed = (ROOT / "cmake/Package.cmake").read_text().split("# Internal")[0]
    assert set(re.findall(r"[\w/]+\.h\b", installed)) == {
        f"{folder}/{name}" for folder, names in listed("C++").items() for name in names if name.endswith(".h")
    }


def prose_of(page):
    return re.sub(r"^```.*?^```", "", page.read_text(), flags=re.M | re.S)


def test_links():
    broken = []
    for page in PAGES:
        for file, anchor in re.findall(r"\]\(([\w./-]*)(?:#([\w-]+))?\)", prose_of(page)):
            target = page.parent / file if file else page
            headings = re.findall(r"^#+ (.*)", prose_of(target), re.M) if anchor and target.exists() else []
            anchors = [re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings]
            if not target.exists() or anchor not in ("", *anchors):
                broken.append(f"{page.name}: {file}#{anchor}")
    assert not broken


def test_the_readme_lists_every_page():
    readme = PAGES[0].read_text()
    assert [page.name for page in (ROOT / "docs").glob("*.md") if f"(docs/{page.name})" not in readme] == []
