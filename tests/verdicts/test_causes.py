"""docs/causes/ lists every cause, and each of its examples gives the cause that it stands under."""

import re
import runpy
import sys
from pathlib import Path

import pytest
import torch
from harness import reporting

import whynan

ROOT = Path(__file__).parents[2]
SOURCES = [
    ROOT / "src/whynan/blame" / name
    for name in ("causes.cc", "derivative_causes.cc", "alerts.cc", "rounding.cc")
]
INTRODUCTION = (ROOT / "docs/causes.md").read_text("utf-8")
PAGES = sorted((ROOT / "docs/causes").glob("*.md"))
SECTIONS = [part for page in PAGES for part in re.split(r"^## ", page.read_text("utf-8"), flags=re.M)[1:]]


def heading(section):
    return section.partition("\n")[0]


def code(section):
    (block,) = re.findall(r"^```python\n(.*?)^```", section, flags=re.M | re.S)
    return block


def causes_in(source):
    """The strings in the first field of each `return {...}`, apart from those in a nested list."""
    fields = re.findall(r"return \{((?:[^,;{}]|\{[^}]*\})*),", source.read_text("utf-8"))
    return {name for field in fields for name in re.findall(r'"(.*?)"', re.sub(r"\{[^}]*\}", "", field))}


@pytest.fixture
def restore_determinism():
    enabled = torch.are_deterministic_algorithms_enabled()
    yield
    torch.use_deterministic_algorithms(enabled)


def test_every_cause_has_one_section():
    causes = {name for source in SOURCES for name in causes_in(source)}
    rules = "".join(path.read_text("utf-8") for path in (ROOT / "src/whynan/ops").iterdir())
    causes |= set(
        re.findall(r'(?:Explanation \w+|\.nan|\.pole|\.overflow|\.slope) =\s*\{\s*"([a-z-]+)"', rules)
    )
    causes |= set(re.findall(r'\{"([a-z-]+)",', (ROOT / "src/whynan/blame/symptoms.cc").read_text("utf-8")))
    assert sorted(map(heading, SECTIONS)) == sorted(causes)


@pytest.mark.filterwarnings("ignore:invalid value encountered:RuntimeWarning")
@pytest.mark.usefixtures("restore_determinism")
@pytest.mark.parametrize("section", SECTIONS, ids=heading)
def test_example_gives_its_cause(section, tmp_path):
    script = tmp_path / "example.py"
    script.write_text(code(INTRODUCTION) + code(section), "utf-8")
    if launch := re.match(r"# whynan run (torchrun .*)", code(section)):
        launcher, *options = launch[1].split()
        address = "--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"
        words = Path(sys.executable).with_name(launcher), *options, *address, script
        report = reporting("run", *words, env={"GLOO_SOCKET_IFNAME": "lo"}).report
        assert [finding["cause"] for finding in report["findings"]] == [heading(section)], report
        return
    settings = dict(re.findall(r"^# whynan run --(\w+) (.*)", code(section)))
    with whynan.watch(out=tmp_path / "trace", **settings) as run:
        runpy.run_path(str(script))
    report = reporting("explain", "dump").report if Path("dump").exists() else run.to_dict()
    assert [finding["cause"] for finding in report["findings"][:1]] == [heading(section)], report
