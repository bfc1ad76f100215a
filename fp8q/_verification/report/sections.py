"""The parts of the page that need no script. Each stays small however many tensors there are."""

from collections import Counter
from math import ceil, prod
from statistics import median

from markupsafe import Markup

from fp8q._formats.registry import FORMATS
from fp8q._results import TensorReport, Verification
from fp8q._text import counted, decibels, format_size
from fp8q._verification.report.heat_map import HeatMap, arrange
from fp8q._verification.report.markup import join, tag
from fp8q._verification.report.remedies import remedy

_MOST_MESSAGES = 200
_MOST_ADVISED = 6
_MOST_TICKS = 32
_LEAST_SPAN_DB = 6.0  # the darkest colour always stands for at least twice the error of the lightest
_STANDS_OUT_DB = 1.0  # below the median tensor
_NOTHING = Markup()


def verdict(result: Verification) -> Markup:
    checked = f"{counted(result.checksums, 'checksum')} checked" if result.checksums else "no checksums to check"
    compared = f"compared with {result.source}" if result.source else "weights not compared with the source"
    return tag(
        "header",
        tag("span.verdict.ok", "OK") if result.ok else tag("span.verdict.failed", "FAILED"),
        tag(
            "div",
            tag("h1", result.output),
            tag("p", " · ".join([result.format or "unquantized or unreadable", checked, compared])),
        ),
    )


def messages(result: Verification) -> Markup:
    return join([_messages("problem", result.problems), _messages("notice", result.notices)])


def _messages(kind: str, texts: list[str]) -> Markup:
    if not texts:
        return _NOTHING
    more = [f"and {len(texts) - _MOST_MESSAGES:,} more, which --json lists"] if len(texts) > _MOST_MESSAGES else []
    items = (tag("li", text) for text in texts[:_MOST_MESSAGES] + more)
    return tag(f"section.{kind}s", tag("h2", counted(len(texts), kind)), tag("ul", *items))


def totals(result: Verification) -> Markup:
    cards = []
    if result.output_bytes:
        share = f"{result.output_bytes / max(1, result.input_bytes):.0%} of the source's "
        note = share + format_size(result.input_bytes) if result.input_bytes else "of safetensors files"
        cards.append(_card("Size", format_size(result.output_bytes), note))
    if result.tensors:
        schemes = ", ".join(str(scheme) for scheme, _ in Counter(t.scheme for t in result.tensors).most_common())
        bits = 8 * sum(t.output_bytes for t in result.tensors) / max(1, sum(prod(t.shape) for t in result.tensors))
        kept_size = format_size(sum(tensor.output_bytes for tensor in result.kept))
        cards += [
            _card("SQNR", decibels(result.sqnr_db), f"largest error {result.max_abs_error:.3g}"),
            _card("Quantized", counted(len(result.tensors), "tensor"), f"{schemes}, {bits:.2f} bits a weight"),
            _card("Kept", counted(len(result.kept), "tensor"), f"{kept_size}, as in the source"),
        ]
    return tag("div.cards", *cards)


def _card(label: str, figure: str, note: str) -> Markup:
    return tag("section", tag("h2", label), tag("strong", figure), tag("p", note))


def heat_map(result: Verification) -> Markup:
    if not result.tensors:
        return _NOTHING
    grid = arrange(result.tensors)
    low, high = _colour_range(grid)
    rows = [
        tag("tr", tag("th", label, scope="row", title=label), *(_cell(tensors, low, high) for tensors in cells))
        for label, cells in grid.rows.items()
    ]
    every = ceil(len(grid.columns) * max(2, *map(len, grid.columns)) / (2 * _MOST_TICKS))
    ticks = (
        tag("th", label, scope="col", colspan=str(min(every, len(grid.columns) - place)))
        for place, label in list(enumerate(grid.columns))[::every]
    )
    widths = tag("colgroup", Markup('<col class="label">' + "<col>" * len(grid.columns)))
    legend = tag("span.legend", decibels(low), tag("i"), decibels(high))
    return tag(
        "section",
        tag("div.heading", tag("h2", "SQNR by layer and projection"), legend),
        tag("table.heat", widths, tag("tbody", *rows), tag("tfoot", tag("tr", tag("th", "layer"), *ticks))),
        tag("p", "Darker is worse. A cell with several tensors shows the lowest. Click one to find it in the table."),
    )


def _colour_range(grid: HeatMap) -> tuple[float, float]:
    """The SQNRs that get the darkest and the lightest colour."""
    shown = (cell[0].sqnr_db for cells in grid.rows.values() for cell in cells if cell)
    figures = [max(0.0, sqnr_db) for sqnr_db in shown if sqnr_db is not None]
    high = max(figures, default=0.0)
    return min([*figures, high - _LEAST_SPAN_DB]), high


def _cell(tensors: list[TensorReport], low: float, high: float) -> Markup:
    if not tensors:
        return tag("td")
    lowest = tensors[0]
    heat = 0 if lowest.sqnr_db is None else min(1, (high - lowest.sqnr_db) / (high - low))
    among = f", the lowest of {len(tensors):,}" if len(tensors) > 1 else ""
    title = f"{lowest.name}: {decibels(lowest.sqnr_db)}{among}"
    return tag("td", title=title, data_name=lowest.name, style=f"--heat:{heat:.3f}")


def advice(result: Verification) -> Markup:
    """The tensors with clearly more error than the rest, each with a flag that would help it."""
    measured = [(tensor, tensor.sqnr_db) for tensor in result.tensors if tensor.sqnr_db is not None]
    if not (measured and result.format):
        return _NOTHING
    heading = tag("h2", "Tensors with the most error")
    typical = median(sqnr_db for _, sqnr_db in measured)
    # After a failure the lowest are always listed, since all may be under --min-sqnr alike.
    lowest = [tensor for tensor, sqnr_db in measured if sqnr_db < typical - _STANDS_OUT_DB or not result.ok]
    if not lowest:
        text = f"Nothing stands out: no tensor is over {_STANDS_OUT_DB:g} dB below the median, {decibels(typical)}."
        return tag("section", heading, tag("p", text))
    head = tag("tr", tag("th", "Tensor"), tag("th.number", "SQNR"), tag("th", "To give it less error"))
    rows = (
        tag(
            "tr",
            tag("td.name", tensor.name),
            tag("td.number", decibels(tensor.sqnr_db)),
            tag("td", tag("code", remedy(tensor, FORMATS[result.format]))),
        )
        for tensor in lowest[:_MOST_ADVISED]
    )
    text = "Add a flag to fp8q quantize. It covers the tensor's whole set, such as q, k and v, or a layer's experts."
    if not result.ok:
        text += " A damaged file needs no flag, only a fresh copy."
    return tag("section", heading, tag("table.list", tag("thead", head), tag("tbody", *rows)), tag("p", text))
