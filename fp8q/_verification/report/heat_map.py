"""Tensors arranged by layer and projection, in a grid whose size does not grow with the model's."""

import re
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

from fp8q._planning.model.names import layer_pattern
from fp8q._results import TensorReport
from fp8q._weights import module_name

MOST_COLUMNS, MOST_ROWS = 128, 40
OTHERS = "(others)"

_LAYER = re.compile(r"(?<![^.])\d{1,9}(?![^.])", re.ASCII)
_NO_LAYER = -1


@dataclass(frozen=True)
class HeatMap:
    columns: list[str]  # a layer's number, or a range of them
    rows: dict[str, list[list[TensorReport]]]  # by projection: the tensors in each column, the worst first


def arrange(tensors: Sequence[TensorReport]) -> HeatMap:
    """Place `tensors`, of which the worst come first, in the grid."""
    placed = [(tensor, _layer(tensor.name), layer_pattern(module_name(tensor.name))) for tensor in tensors]
    layers = sorted({layer for _, layer, _ in placed})
    width = -(-len(layers) // MOST_COLUMNS)
    column_of = {layer: place // width for place, layer in enumerate(layers)}
    columns = [_span(layers[first : first + width]) for first in range(0, len(layers), width)]
    # Where there are too many projections, those with the worst tensors keep their rows.
    labels = _labels(sorted(list(dict.fromkeys(projection for _, _, projection in placed))[:MOST_ROWS]))
    cells: dict[str, list[list[TensorReport]]] = defaultdict(lambda: [[] for _ in columns])
    for tensor, layer, projection in placed:
        cells[labels.get(projection, OTHERS)][column_of[layer]].append(tensor)
    return HeatMap(columns, {label: cells[label] for label in (*labels.values(), OTHERS) if label in cells})


def _layer(name: str) -> int:
    return int(match[0]) if (match := _LAYER.search(name)) else _NO_LAYER


def _span(layers: list[int]) -> str:
    ends = dict.fromkeys((layers[0], layers[-1]))
    return "–".join("none" if layer == _NO_LAYER else str(layer) for layer in ends)


def _labels(projections: list[str]) -> dict[str, str]:
    """Each projection's row label: its name without the "model.layers.*." that they all begin with."""
    head, star, _ = projections[0].partition("*.")
    shared = head + star if star and all(projection.startswith(head + star) for projection in projections) else ""
    return {projection: projection.removeprefix(shared) for projection in projections}
