"""What the syntax tree says of the statement marked `# here`, called from the one marked `# caller`."""

import textwrap
from pathlib import Path

import pytest
from whynan._source import facts_of
from whynan._source.tree import Position


def facts(body):
    path = Path(f"program_{len(list(Path().iterdir()))}.py").absolute()
    path.write_text("import math, numpy as np, torch\n" + textwrap.dedent(body))
    lines = list(enumerate(path.read_text().splitlines(), 1))
    own = [Position(str(path), n) for mark in ("# here", "# caller") for n, line in lines if mark in line]
    return {name for name, holds in facts_of(own[0], own)._asdict().items() if holds}


@pytest.mark.parametrize(
    ("body", "expected"),
    [
        ("torch.tensor([0, -np.inf])  # here", {"writes_infinity"}),
        ("torch.tensor(  # here\n    [0, float('-Infinity')]\n)", {"writes_infinity"}),
        (
            "LOW = -math.inf\nROW = [0, LOW]\ndef f():\n    return torch.tensor(ROW)  # here",
            {"writes_infinity"},
        ),
        ("from math import nan as gap\ntorch.tensor([gap])  # here", {"writes_nan"}),
        (
            "class A:\n    GAP = float('nan')\n    def f(s):\n        torch.tensor(s.GAP)  # here",
            {"writes_nan"},
        ),
        ("inf = load()\ninf_batch = torch.tensor(inf)  # here, may hold inf or nan", set()),
        ("torch.tensor(row['inf'])  # here", set()),
        ("best = math.inf\nbest = load()\ntorch.tensor(best)  # here", set()),
        ("low = -math.inf\ndef f(low):\n    torch.tensor(low)  # here", set()),
        ("while error > 1e-3:  # here\n    step()", {"is_loop_test"}),
        ("while not error <= 1e-3:  # here\n    step()", set()),
        ("while True:\n    done = error < 1e-3  # here", set()),
    ],
)
def test_literals_and_loops(body, expected):
    assert facts(body) - {"is_used"} == expected


@pytest.mark.parametrize(
    "later",
    [
        "\n\n# Gaps are left out.\nprint(len(v), np.nanmean(v))",
        "print(v[~np.isnan(v)].mean())",
        "v[np.isnan(v)] = 0\nprint(v)",
        "ok = np.isfinite(v)\nif ok.any():\n    v = v[ok]\nprint(v.mean())",
        "print(min(x for x in v if not math.isnan(x)))",
        "v = np.where(np.isnan(v), 0, v)\nprint(v)",
        "for x in v:\n    if math.isnan(x):\n        continue\n    print(x)",
        "def show(values):\n    print(np.nanmax(values))\nshow(v * 100)",
        "print([row['a'] for row in [{'a': v}] if not math.isnan(row['a'])])",
        "if v <= best:\n    accept()",
        "rows = []\nrows.append(v)\nprint(np.nanmean(rows))",
    ],
)
def test_a_value_that_is_cleaned(later):
    assert facts("v = t.numpy()  # here\n" + later) - {"is_tested"} == {"is_dropped"}


@pytest.mark.parametrize(
    "later",
    [
        "np.save('v', v)  # no dropna needed",
        "print(np.nanmean(w))\nnp.save('v', v)",
        "if np.isnan(v).any():\n    print('oh')",
        "print(np.isnan(v).sum())",
        "print(v > 0.5)",
        "print(v)\nif v <= best:\n    accept()",
        "print([x for x in v if math.isnan(x)])",
        "print(v[np.isnan(v)])",
        "print(w[~np.isnan(w)], v)",
        "print(v)\nv = other()\nprint(np.nanmean(v))",
        "def dropna(x):\n    print(x)\ndropna(v)",
    ],
)
def test_a_value_that_is_not(later):
    assert "is_dropped" not in facts("v = t.numpy()  # here\n" + later)


@pytest.mark.parametrize(
    ("later", "is_dropped"),
    [
        ("print(v[:count].mean())", True),
        ("print(v[(radius > 0) & (radius < 1), 0])", True),
        ("print(v[:5])", False),
        ("print(v[:-1])", False),
        ("print(v[index])", False),
        ("print(v[:count], v.mean())", False),
    ],
)
@pytest.mark.parametrize("first", ["v = t.numpy()", "(v,) = session.run(None, feeds)"])
def test_a_value_of_which_rows_are_cut_off(first, later, is_dropped):
    assert facts(f"{first}  # here\n{later}") == {"is_used", *["is_dropped"] * is_dropped}


@pytest.mark.parametrize(
    ("test", "is_retried"),
    [
        ("if np.isfinite(v).all():\n        break", True),
        ("if not np.any(np.isnan(v)):\n        break", True),
        ("if np.isnan(v).any():\n        grow()\n    else:\n        break", True),
        ("if np.isnan(v).any():\n        break", False),
        ("if np.isfinite(v).all():\n        print('fine')", False),
    ],
)
def test_a_value_that_is_computed_until_it_is_finite(test, is_retried):
    assert ("is_retried" in facts(f"for _ in tries:\n    v = t.numpy()  # here\n    {test}")) == is_retried


def test_a_value_that_is_both_cleaned_and_used():
    assert facts("v = t.numpy()  # here\nprint(np.nanmean(v))\nnp.save('v', v)") == {"is_dropped", "is_used"}
    assert facts("print(t, np.nanmean(w))  # here") == {"is_dropped", "is_used"}


@pytest.mark.parametrize(("cleaned", "expected"), [("v", "is_dropped"), ("w", "is_used")])
def test_a_value_is_followed_into_the_caller(cleaned, expected):
    body = f"""
        def f(t):
            return t.numpy()  # here
        v = f(t)  # caller
        {cleaned} = np.nanmean({cleaned})
        print(v)
    """
    assert facts(body) == {expected}


def test_a_line_that_guards_its_own_division():
    assert facts("v = np.where(b > 0, a / b, 0)  # here\nprint(v)") == {"is_dropped"}
    assert facts("v = np.log(x)  # here, where x is in dollars\nprint(v)") == {"is_used"}


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        ("print(torch.where(m, a, b).log())", {"is_used"}),
        ("print(torch.nan_to_num(a) / b)", {"is_used"}),
        ("print(float(np.nanmean(a)))", {"is_dropped"}),
        ("print(np.log(np.where(m, a, b)))", {"is_dropped", "is_used"}),
    ],
)
def test_only_what_numpy_does_last_cleans_a_value(line, expected):
    assert facts(line + "  # here") == expected


def test_a_file_that_does_not_parse_has_no_facts():
    assert facts("v = np.nanmean(float('inf')  # here") == set()
