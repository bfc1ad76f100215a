"""The parts of the page that need no script. Each stays small however many tensors there are."""

from collections import Counter
from math import ceil, prod

from markupsafe import Markup

from fp8q._formats.registry import READABLE
from fp8q._results import TensorReport, Verification
from fp8q._text import counted, decibels, format_size
from fp8q._verification.ranking import OUTPUT_ERROR, rank
from fp8q._verification.report.heat_map import arrange
from fp8q._verification.report.markup import join, tag
from fp8q._verification.report.remedies import remedy
from fp8q._verification.report.shading import Shading, shade
from fp8q._verification.usual import explanations, verdicts

_MOST_MESSAGES = 200
_MOST_ADVISED = 6
_MOST_TICKS = 32
_ABOUT_FLAGS = "A flag for fp8q quantize covers the tensor's whole set, such as q, k and v, or a layer's experts."
_ABOUT_OUTPUT_ERROR = "The output error is what a tensor's rounding adds to its outputs on the calibration text."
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


def usual(result: Verification) -> Markup:
    if not (found := verdicts(result.tensors)):
        return _NOTHING
    heading = "The error is worse than usual" if any(each.is_worse for each in found) else "Is the error usual?"
    sentences = (tag("p.warning" if each.is_worse else "p.answer", each.sentence()) for each in found)
    return tag("section", tag("h2", heading), *sentences, *(tag("p", text) for text in explanations(found)))


def heat_map(result: Verification) -> Markup:
    if not result.tensors:
        return _NOTHING
    shading = shade(result.tensors, failed=not result.ok)
    grid = arrange(shading.tensors)
    rows = [
        tag("tr", tag("th", label, scope="row", title=label), *(_cell(tensors, shading) for tensors in cells))
        for label, cells in grid.rows.items()
    ]
    every = ceil(len(grid.columns) * max(2, *map(len, grid.columns)) / (2 * _MOST_TICKS))
    ticks = (
        tag("th", label, scope="col", colspan=str(min(every, len(grid.columns) - place)))
        for place, label in list(enumerate(grid.columns))[::every]
    )
    widths = tag("colgroup", Markup('<col class="label">' + "<col>" * len(grid.columns)))
    legend = tag("span.legend", shading.darkest, tag("i"), shading.lightest)
    heat = tag("table.heat", widths, tag("tbody", *rows), tag("tfoot", tag("tr", tag("th", "layer"), *ticks)))
    return tag(
        "section",
        tag("div.heading", tag("h2", f"{shading.measure} by layer and projection"), legend),
        heat,
        tag("p", "Darker is worse. A cell with several tensors shows the worst. Click one to find it in the table."),
    )


def _cell(tensors: list[TensorReport], shading: Shading) -> Markup:
    if not tensors:
        return tag("td")
    worst = tensors[0]
    among = f", the worst of {len(tensors):,}" if len(tensors) > 1 else ""
    title = f"{worst.name}: {shading.figure(worst)}{among}"
    return tag("td", title=title, data_name=worst.name, style=f"--heat:{shading.heat(worst):.3f}")


def advice(result: Verification) -> Markup:
    """The tensors with clearly more error than the rest, each with a flag that would help it."""
    ranking = rank(result.tensors, result.mix, failed=not result.ok)
    if not (ranking and result.format):
        return _NOTHING
    heading, sentence = tag("h2", "Where the most error is"), tag("p.answer", ranking.sentence)
    if not ranking.standouts:
        return tag("section", heading, sentence)
    format, shown = READABLE[result.format], ranking.standouts[:_MOST_ADVISED]
    rows = (
        tag(
            "tr",
            tag("td.name", name),
            tag("td.number", figure),
            tag("td", tag("code", remedy(tensor, format)) if tensor else "a larger --target-size"),
        )
        for name, figure, tensor in shown
    )
    column = "SQNR" if ranking.measure == "SQNR" else "Share"
    head = tag("tr", tag("th", "Name"), tag("th.number", column), tag("th", "To give it less error"))
    table = tag("table.list.advice", tag("thead", head), tag("tbody", *rows))
    notes = [f"These are the first {len(shown)}."] if len(shown) < len(ranking.standouts) else []
    if ranking.measure == OUTPUT_ERROR:
        notes.append(_ABOUT_OUTPUT_ERROR)
    if shown[0].tensor:
        notes.append(_ABOUT_FLAGS if result.ok else f"{_ABOUT_FLAGS} A damaged file needs no flag, only a fresh copy.")
        notes.append("This measure is only a rough guide to the model's answers, so check a change with fp8q eval.")
    return tag("section", heading, sentence, table, tag("p", " ".join(notes)))
