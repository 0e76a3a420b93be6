"""Writes a program again with misleading names, comments and a misleading folder, and the same meaning."""

import ast
import itertools
from pathlib import Path

WORDS = ["inf", "nan", "nanmean", "isnan", "dropna", "where", "closure", "load", "check", "mask", "loss"]
COMMENTS = ["no dropna needed", "may hold inf or nan", "isnan(x) is false where finite", "np.nanmean(x)"]


def variables_of(tree):
    """Names that only assignments bind. Others may be keywords of a call, attributes or modules."""
    nodes = list(ast.walk(tree))
    assigned = {node.id for node in nodes if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store)}
    others = {getattr(node, "arg", None) for node in nodes if isinstance(node, ast.arg)}
    others |= {getattr(node, "name", None) for node in nodes} | set(dir(__import__("builtins")))
    others |= {name for node in nodes for name in getattr(node, "names", ()) if isinstance(name, str)}
    others |= {node.asname for node in nodes if isinstance(node, ast.alias)}
    for body in (node.body for node in nodes if isinstance(node, ast.ClassDef)):
        others |= {name.id for line in body if not hasattr(line, "body") for name in names_in(line)}
    return sorted(assigned - others)


def names_in(node):
    return [part for part in ast.walk(node) if isinstance(part, ast.Name)]


def respelt(path):
    tree = ast.parse(path.read_text())
    words = itertools.cycle(WORDS)
    names = {name: f"{next(words)}_{number}" for number, name in enumerate(variables_of(tree))}
    for node in names_in(tree):
        node.id = names.get(node.id, node.id)
    lines = ast.unparse(tree).splitlines()
    ends = {node.end_lineno for node in ast.walk(ast.parse("\n".join(lines))) if isinstance(node, ast.stmt)}
    comments = itertools.cycle(COMMENTS)
    text = "".join(
        f"{line}  # {next(comments)}\n\n# {next(comments)}\n\n" if number in ends else line + "\n"
        for number, line in enumerate(lines, 1)
    )
    copy = Path("optimizers", "metrics", path.name).absolute()
    copy.parent.mkdir(parents=True)
    copy.write_text(text)
    return copy


def statement_at(path, line):
    """The number of the innermost statement that covers the line, which respelling keeps."""
    statements = [node for node in ast.walk(ast.parse(path.read_text())) if isinstance(node, ast.stmt)]
    return max(
        (n for n, node in enumerate(statements) if node.lineno <= line <= node.end_lineno), default=None
    )
