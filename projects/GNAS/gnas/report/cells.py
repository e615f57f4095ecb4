"""The layout of a cell's graph, which templates/cell.html draws.

Each node has a column to itself, and lies one row below the lowest state that it reads. An edge
moves sideways just under its source and then falls down its node's column, so it meets no box.
"""

from typing import NamedTuple

from gnas.nas.genotype import INPUTS, NODES, Nodes
from gnas.nas.operations import CANDIDATES
from recipnorm.page.palette import colours

OPERATION_COLOURS = colours(CANDIDATES)

_COLUMN, _ROW, _MARGIN = 132, 128, 24
_BRANCH_OFFSETS = (-32, 32)

Point = tuple[float, float]


class Branch(NamedTuple):
    operation: str
    colour: str
    source: Point
    x: float
    node: Point


class Graph(NamedTuple):
    size: Point
    inputs: dict[str, Point]
    nodes: dict[str, Point]
    branches: list[Branch]
    output: Point


def state_name(state: int) -> str:
    """States are numbered as in ``genotype.json``."""
    return f"in {state}" if state < INPUTS else str(state)


def lay_out(nodes: Nodes) -> Graph:
    width = NODES * _COLUMN + _MARGIN
    states: list[Point] = [(width * (i + 1) / (INPUTS + 1), _MARGIN) for i in range(INPUTS)]
    branches = []
    for column, pair in enumerate(nodes):
        x = _MARGIN / 2 + (column + 0.5) * _COLUMN
        node = x, max(states[source][1] for _, source in pair) + _ROW
        uncrossed = sorted(pair, key=lambda branch: states[branch[1]])
        branches += [
            Branch(name, OPERATION_COLOURS[name], states[source], x + offset, node)
            for (name, source), offset in zip(uncrossed, _BRANCH_OFFSETS, strict=True)
        ]
        states.append(node)
    bottom = max(y for _, y in states) + _ROW / 2
    named = [(state_name(state), point) for state, point in enumerate(states)]
    size = width, bottom + _MARGIN
    return Graph(size, dict(named[:INPUTS]), dict(named[INPUTS:]), branches, (width / 2, bottom))
