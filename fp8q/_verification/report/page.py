"""Assembling the page, and deciding where it may be written."""

import base64
import hashlib
import json
from collections.abc import Iterable
from importlib.resources import files
from string import Template

from fp8q._checkpoint.checkpoint import Location
from fp8q._checkpoint.folder import Folder
from fp8q._errors import OutputError
from fp8q._output.destination import Destination
from fp8q._results import TensorReport, Verification
from fp8q._text import printable, significant
from fp8q._verification.ranking import output_shares
from fp8q._verification.report import sections
from fp8q._verification.report.markup import join
from fp8q._version import VERSION

_SIGNATURE = b'<meta name="generator" content="fp8q '
_HEAD_BYTES = 256


def report_destination(location: Location, folders: Iterable[Folder], listed: Iterable[str]) -> Destination:
    """`folders` are the checkpoints', and `listed` the files that the manifest covers, which may include a report."""
    destination = Destination(location)
    path = destination.path
    taken = path.exists() and path.stat().st_size > 0
    is_report = False
    if taken:
        with open(path, "rb") as file:
            is_report = _SIGNATURE in file.read(_HEAD_BYTES)
    for folder in folders:
        if destination.lies_in(folder) and (not is_report or path.name in listed):
            raise OutputError(f"{destination.label}: it is a file of {folder.label}. Choose another name for --html.")
    if taken and not is_report and path.suffix.lower() not in (".html", ".htm"):
        raise OutputError(f"{destination.label}: it exists and is not an HTML file. Choose another name for --html.")
    return destination


def render(result: Verification) -> bytes:
    script = _asset("table.js")
    parts = (sections.verdict, sections.messages, sections.totals, sections.usual, sections.advice, sections.heat_map)
    shares = output_shares(result.tensors) if result.ok else {}
    rows = json.dumps(
        [_row(tensor, shares.get(tensor.name)) for tensor in result.tensors + result.kept], separators=(",", ":")
    )
    page = Template(_asset("page.html")).substitute(
        version=VERSION,
        title=join([f"{'OK' if result.ok else 'FAILED'}: {result.output}"]),
        style=_asset("page.css"),
        sections="\n".join(part(result) for part in parts),
        rows=rows.replace("<", "\\u003c"),  # a "</script>" in a name would end the element
        script=script,
        script_hash=base64.b64encode(hashlib.sha256(script.encode()).digest()).decode(),
    )
    return page.encode()


def _row(tensor: TensorReport, share: float | None) -> list[object]:
    """One tensor's values, in the order of the table's columns."""
    fate = (tensor.scheme or "kept") + (f": {tensor.reason}" if tensor.reason else "")
    sqnr_db = tensor.sqnr_db and round(tensor.sqnr_db, 3)
    max_abs_error = tensor.max_abs_error and significant(tensor.max_abs_error)
    sizes = tensor.input_bytes, tensor.output_bytes
    share = share and significant(share)
    return [printable(tensor.name), tensor.shape, printable(fate), *sizes, sqnr_db, max_abs_error, share]


def _asset(name: str) -> str:
    return (files(__package__) / name).read_text(encoding="utf-8")
