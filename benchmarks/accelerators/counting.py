"""Counting in the text of a program."""

import re

_COMPUTATION = re.compile(r"^(ENTRY )?%?([\w.\-]+) \(.*?\{\n(.*?)^\}", re.MULTILINE | re.DOTALL)
_LOOP = re.compile(r" while\(.*body=%?([\w.\-]+)")


def launches_per_turn(compiled: str) -> int:
    """The kernels in one turn of the largest outermost loop, or in all if there is no loop.

    Inner loops count by their trips where those are known, and a branch as its longest arm.
    """
    found = _COMPUTATION.findall(compiled)
    bodies = {name: body for _, name, body in found}

    def in_line(line: str) -> int:
        if loop := _LOOP.search(line):
            trips = re.search(r'"known_trip_count":\{"n":"(\d+)"', line)
            return (int(trips[1]) if trips else 1) * in_body(loop[1])
        if re.search(r" (conditional|call)\(", line):
            return max(in_body(name) for name in re.findall(r"%([\w.\-]+)", line) if name in bodies)
        return bool(re.search(r" (fusion|custom-call|copy|sort)\(", line))

    def in_body(name: str) -> int:
        return sum(map(in_line, bodies[name].splitlines()))

    entry = next(name for is_entry, name, _ in found if is_entry)
    return max(map(in_body, _LOOP.findall(bodies[entry]) or [entry]))


def gathers_and_loops(lowered: str) -> tuple[int, int]:
    """A TPU's compile time grows with these, and they can be counted without its compiler."""
    return lowered.count('"stablehlo.gather"('), lowered.count("stablehlo.while(")
