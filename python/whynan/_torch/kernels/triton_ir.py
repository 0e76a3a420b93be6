"""Reads from the text of a kernel's Triton IR what it does with each of its pointers."""

from __future__ import annotations

import re
from dataclasses import dataclass, field
from typing import NamedTuple

READ, WRITE = 1, 2

# What these do to the memory at their first operand.
_ACCESS = {
    **dict.fromkeys(("load", "descriptor_load", "descriptor_gather", "atomic_load", "atomic_poll"), READ),
    **dict.fromkeys(("store", "descriptor_store", "descriptor_scatter", "atomic_store"), WRITE),
    **dict.fromkeys(("atomic_rmw", "atomic_cas", "descriptor_reduce"), READ | WRITE),
}
# These only make one address from another. Any other op may do anything with one.
_ADDRESSING = re.compile(
    r"(arith|scf|cf|ub)\..*|tt\.(addptr|splat|unsplat|broadcast|expand_dims|reshape|trans|bitcast|cat|join"
    r"|split|advance|make_tensor_ptr|make_tensor_descriptor|ptr_to_int|int_to_ptr)"
)
# Any other op gives a NaN for a NaN.
_MAY_LOSE_NAN = re.compile(
    r"\b(arith\.(cmpf|fpto[su]i|m(ax|in)numf)|tt\.(clampf|elementwise_inline_asm|atomic_cas)"
    r"|tt\.bitcast [^:]*: (tensor<\w*x)?b?f\d|tt\.extern_elementwise .*(-> (tensor<\w*x)?i\d|_fm(ax|in)))"
)
_ENTRY = re.compile(r"tt\.func public @.*")
_POINTER = re.compile(r"(%[\w$.-]+): !tt\.(?:ptr|tensordesc)")
_VALUE = re.compile(r"%[\w$.-]+(?:#\d+)?")
_OP = re.compile(r'(?:(%[^=]*) = )?"?(\w+\.[\w.]+)"?(.*)')
_CARRIED = re.compile(r"(%[\w$.-]+) = (%[\w$.#-]+)")


class Accesses(NamedTuple):
    modes: list[int]  # READ and WRITE, for each pointer among the arguments in turn
    is_repeatable: bool  # it prints nothing, and uses no address that it has read from memory
    may_lose_nan: bool  # in a comparison, a maximum or an integer


@dataclass(eq=False)
class _Value:
    """It may be made from any of `sources`."""

    sources: list[_Value] = field(default_factory=list)

    def reach(self) -> set[_Value]:
        found, waiting = {self}, [self]
        while waiting:
            fresh = set(waiting.pop().sources) - found
            found |= fresh
            waiting += fresh
        return found


class _Region(NamedTuple):
    op: str
    results: list[_Value]
    carried: list[_Value]  # by a loop


class _Reader:
    def __init__(self, entry: str) -> None:
        self._values = {name: _Value() for name in _POINTER.findall(entry)}
        self.pointers = list(self._values.values())
        self.uses: list[tuple[_Value, int]] = []
        self.made_pointers: list[_Value] = []
        self.regions = [_Region("", [], [])]
        self._branched = _Value()  # all that a branch hands to a block

    def read(self, line: str) -> None:
        if line.startswith("}"):
            if not line.endswith("{"):
                self.regions.pop()
        elif line.startswith("^"):
            self._read_block(_VALUE.findall(line))
        elif found := _OP.match(line):
            region = self._read_op(found[1] or "", found[2], found[3])
            if line.endswith("{"):
                self.regions.append(region)

    def _read_block(self, names: list[str]) -> None:
        region = self.regions[-1]
        is_loop_body = region.op == "scf.while" and len(names) == len(region.results)
        for place, name in enumerate(names):
            self._values[name] = _Value([region.results[place] if is_loop_body else self._branched])

    def _read_op(self, named: str, op: str, rest: str) -> _Region:
        operands = [self._values.get(name) or _Value() for name in _VALUE.findall(rest)]
        results = self._define(named)
        carried = []
        if op in ("scf.for", "scf.while"):
            pairs = _CARRIED.findall(rest)[op == "scf.for" :]
            carried = [_Value([self._values.get(first) or _Value()]) for _, first in pairs]
            self._values.update(zip((name for name, _ in pairs), carried, strict=True))
            if op == "scf.for":
                _link(results, carried)
        elif op == "scf.yield":
            _link(self.regions[-1].carried or self.regions[-1].results, operands)
        elif op == "scf.condition":
            _link(self.regions[-1].results, operands[1:])
        elif op.startswith("cf."):
            self._branched.sources += operands
        elif (mode := _ACCESS.get(op.removeprefix("tt."))) is not None:
            self.uses.append((operands[0], mode))
        elif op not in ("scf.if", "arith.cmpi"):
            for result in results:
                result.sources += operands
            if op == "tt.int_to_ptr":
                self.made_pointers += results
            if not _ADDRESSING.fullmatch(op):
                self.uses += [(operand, READ | WRITE) for operand in operands]
        return _Region(op, results, carried)

    def _define(self, named: str) -> list[_Value]:
        names = []
        for name, count in re.findall(r"(%[\w$.-]+)(?::(\d+))?", named):
            names += [f"{name}#{place}" for place in range(int(count))] if count else [name]
        self._values.update({name: _Value() for name in names})
        return [self._values[name] for name in names]


def _link(values: list[_Value], sources: list[_Value]) -> None:
    for value, source in zip(values, sources, strict=False):
        value.sources.append(source)


def accesses_of(text: str) -> Accesses | None:
    """None for text that has no kernel."""
    entry = _ENTRY.search(text)
    if entry is None:
        return None
    reader = _Reader(entry[0])
    for line in text[entry.end() :].splitlines():
        if reader.regions:
            reader.read(line.strip())
    sources = {mode: _Value([v for v, used in reader.uses if used & mode]).reach() for mode in (READ, WRITE)}
    modes = [sum(mode for mode in sources if pointer in sources[mode]) for pointer in reader.pointers]
    is_direct = all(made.reach().intersection(reader.pointers) for made in reader.made_pointers)
    return Accesses(modes, is_direct and "tt.print" not in text, bool(_MAY_LOSE_NAN.search(text)))
