"""Architectures: choosing one from alphas, and its JSON form.

A cell has two inputs (states 0 and 1) and four nodes (states 2 to 5). A genotype lists, for each
kind of cell and each node, the node's two branches as [operation, state]::

    {"normal": [[["sep_conv_3x3", 0], ["skip_connect", 1]], ...], "reduction": [...]}
"""

import json
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from gnas.nas.operations import CANDIDATES, OPERATIONS
from recipnorm.common.errors import UserError

INPUTS = 2
NODES = 4
GENOTYPE_FILE = "genotype.json"
KINDS = ("normal", "reduction")
# The rows of an alpha table, as (node, state that it reads).
EDGES = [(node, source) for node in range(NODES) for source in range(INPUTS + node)]
MAX_FILE_BYTES = 1 << 16

Nodes = list[list[tuple[str, int]]]
Genotype = dict[str, Nodes]


def initial_alphas(generator: torch.Generator | None = None) -> Tensor:
    return 1e-3 * torch.randn(len(EDGES), len(CANDIDATES), generator=generator)


def derive(alphas: Mapping[str, Tensor]) -> Genotype:
    """Each node keeps its two strongest edges, and each of them its strongest real operation."""
    genotype: Genotype = {}
    for kind, table in alphas.items():
        strengths, choices = table.detach().softmax(1)[:, : len(OPERATIONS)].max(1)
        ranked = strengths.argsort(descending=True, stable=True).tolist()
        genotype[kind] = [
            [
                (CANDIDATES[choices[edge]], EDGES[edge][1])
                for edge in sorted([e for e in ranked if EDGES[e][0] == node][:2])
            ]
            for node in range(NODES)
        ]
    return genotype


def random_genotype(seed: int) -> Genotype:
    """The paper's control without NAS: the architecture of alphas that were never trained."""
    generator = torch.Generator().manual_seed(seed)
    return derive({kind: initial_alphas(generator) for kind in KINDS})


def entropy(alphas: Tensor) -> Tensor:
    """The mean entropy of the edges' softmax, in nats: log 8 = 2.079 while nothing is preferred."""
    return torch.special.entr(alphas.detach().softmax(1)).sum(1).mean()


def describe(nodes: Nodes) -> str:
    return " | ".join(" + ".join(f"{name}({source})" for name, source in node) for node in nodes)


def dumps(genotype: Genotype) -> str:
    """JSON with one node a line."""
    cells = (
        f'  "{kind}": [\n' + ",\n".join(f"    {json.dumps(node)}" for node in nodes) + "\n  ]"
        for kind, nodes in genotype.items()
    )
    return "{\n" + ",\n".join(cells) + "\n}\n"


def load_genotype(path: str | Path, kinds: Collection[str] = KINDS) -> Genotype:
    """Read the cells of these kinds from a JSON file."""
    try:
        if Path(path).stat().st_size > MAX_FILE_BYTES:
            raise ValueError(f"it is over {MAX_FILE_BYTES >> 10} KiB")
        return parse(json.loads(Path(path).read_bytes()), kinds)
    except OSError as error:
        raise UserError(f"{path}: cannot read the genotype: {error.strerror}") from None
    except (ValueError, RecursionError) as error:
        raise UserError(f"{path}: not a valid genotype: {error}") from None


def parse(data: Any, kinds: Collection[str] = KINDS) -> Genotype:
    """Check decoded JSON, and keep the cells of these kinds. Raises ValueError."""
    if not isinstance(data, dict) or not set(kinds) <= set(data) <= set(KINDS):
        raise ValueError(f"expected an object with the keys {' and '.join(kinds)}")
    return {kind: _parse_cell(data[kind], f"{kind} cell") for kind in kinds}


def _parse_cell(nodes: Any, where: str) -> Nodes:
    if not _has_length(nodes, NODES):
        raise ValueError(f"{where}: expected a list of {NODES} nodes")
    nodes = [_parse_node(node, INPUTS + i, where) for i, node in enumerate(nodes)]
    # Whatever fed only an unread input would never get a gradient.
    if unread := set(range(INPUTS)) - {source for node in nodes for _, source in node}:
        raise ValueError(f"{where}: nothing reads state {min(unread)}, one of its two inputs")
    return nodes


def _parse_node(branches: Any, state: int, where: str) -> list[tuple[str, int]]:
    where = f"{where}, state {state}"
    if not (_has_length(branches, 2) and all(_has_length(branch, 2) for branch in branches)):
        raise ValueError(f"{where}: expected two [operation, state] pairs")
    for name, source in branches:
        if not (isinstance(name, str) and name in OPERATIONS):
            raise ValueError(f"{where}: {name!r} is not one of {', '.join(OPERATIONS)}")
        if type(source) is not int or not 0 <= source < state:
            raise ValueError(f"{where}: can read states 0 to {state - 1}, not {source!r}")
    return [(name, source) for name, source in branches]


def _has_length(value: Any, length: int) -> bool:
    return isinstance(value, list | tuple) and len(value) == length
