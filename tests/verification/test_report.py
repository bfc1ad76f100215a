import json
import os
import re
import shlex
import shutil
import subprocess
import sys
from dataclasses import replace
from html.parser import HTMLParser
from pathlib import Path

import pytest

import fp8q
from fp8q._cli.main import main
from fp8q._verification.report.page import render
from tests.models import CONFIG, contents, llama, noise, save

HOSTILE = [
    "model.layers.0.</script><img src=x onerror=document.title='run'>.weight",
    'model.layers.1."><svg onload=alert(1)><!--<script>.weight',
    "model.layers.1.it's [a] $rows * `id` &amp; x=y.weight",
]

# Runs in a frame around the report, whose own policy allows no other script.
PROBE = """<!doctype html><iframe src="report.html" width="1200" height="800"></iframe><pre></pre><script>
onload = () => {
  const page = frames[0].document, $ = (selector) => page.querySelector(selector);
  const names = () => [...page.querySelectorAll("#all td.name")].map((cell) => cell.textContent);
  const search = (text) => { $("#search").value = text; $("#search").dispatchEvent(new Event("input")); };
  const sort = (column) => page.querySelectorAll("#all th button")[column].click();
  document.querySelector("pre").textContent = JSON.stringify((() => { %s })());
};
</script>"""


class Page(HTMLParser):
    """The text inside each kind of element, and the attributes of them all."""

    def __init__(self, path):
        super().__init__()
        self.texts, self.attributes, self._tag = {}, set(), None
        self.feed(Path(path).read_text(encoding="utf-8"))

    def handle_starttag(self, tag, attributes):
        self._tag = tag
        self.texts.setdefault(tag, [])
        self.attributes |= {name for name, _ in attributes}

    def handle_data(self, data):
        if self._tag and data.strip():
            self.texts[self._tag].append(data)


@pytest.fixture
def browser(tmp_path):
    """Opens report.html, and gives what some JavaScript returns."""
    if not (chromium := shutil.which("chromium") or shutil.which("chromium-browser")):
        pytest.skip("needs chromium on PATH")

    def probe(script):
        (tmp_path / "probe.html").write_text(PROBE % script)
        flags = "--headless --disable-gpu --disable-quic --no-first-run --disable-background-networking "
        flags += "--disable-component-update --disable-sync --allow-file-access-from-files --dump-dom"
        flags += " --no-sandbox" * (os.geteuid() == 0)
        command = [chromium, *flags.split(), f"--user-data-dir={tmp_path}/profile", (tmp_path / "probe.html").as_uri()]
        (tmp_path / "dom.html").write_bytes(subprocess.run(command, capture_output=True, timeout=120).stdout)
        return json.loads(Page(tmp_path / "dom.html").texts["pre"][0])

    return probe


@pytest.fixture
def output(source):
    return Path(fp8q.quantize(source, fsync=False).output)


@pytest.fixture
def hostile(tmp_path):
    source = save(tmp_path / "<b>model", {name: noise(64, 64, seed=n) for n, name in enumerate(HOSTILE)}, config=None)
    return fp8q.verify(fp8q.quantize(source).output, min_sqnr=99, html=tmp_path / "report.html")


def test_the_page_has_the_figures_and_needs_nothing_else(tmp_path, output):
    result, page = fp8q.verify(output, html=tmp_path / "report.html"), Page(tmp_path / "report.html")
    assert page.texts["span"][0] == "OK" and f"{result.sqnr_db:.2f} dB" in page.texts["strong"]
    assert [row[0] for row in json.loads(page.texts["script"][0])] == [t.name for t in result.tensors + result.kept]
    assert {"mlp.down_proj", "self_attn.q_proj", "0", "1"} <= set(page.texts["th"])
    assert not page.attributes & {"src", "href"}
    assert not re.search(r"https?:|url\(|@import", (tmp_path / "report.html").read_text(encoding="utf-8"))


@pytest.mark.parametrize("flags", [[], ["--checksums-only"]], ids=str)
@pytest.mark.parametrize("size", [0, 100_000], ids=["emptied", "cut short"])
def test_a_failure_is_reported_too(tmp_path, output, flags, size):
    os.truncate(shard := next(output.glob("*.safetensors")), size)
    assert main(["verify", str(output), "--html", str(tmp_path / "report.html"), *flags]) == 1
    page = Page(tmp_path / "report.html")
    assert page.texts["span"][0] == "FAILED" and shard.name in page.texts["li"][0]


def test_checksums_only_needs_no_source_and_says_what_it_left_out(tmp_path, source, output):
    shutil.rmtree(source)
    assert fp8q.verify(output, checksums_only=True, html=tmp_path / "report.html").ok
    assert "weights not compared" in Page(tmp_path / "report.html").texts["p"][0]


def test_names_stay_text(tmp_path, hostile):
    page = Page(tmp_path / "report.html")
    assert not {"img", "svg", "b"} & page.texts.keys() and not {"onerror", "onload"} & page.attributes
    assert set(HOSTILE) <= set(page.texts["td"]) and page.texts["li"] == hostile.problems


def test_a_remedy_survives_the_shell_and_reaches_only_its_tensor(tmp_path, hostile):
    for tensor, flag in zip(hostile.tensors, Page(tmp_path / "report.html").texts["code"], strict=True):
        printed = subprocess.run(f"printf '%s\\n' {flag}", shell=True, capture_output=True, text=True).stdout
        plan = fp8q.quantize(tmp_path / "<b>model", skip=printed.splitlines()[1:], dry_run=True)
        assert [t.name for t in plan.tensors if not t.scheme] == [tensor.name]


def test_an_even_result_is_pale_and_gets_no_advice(tmp_path, output):
    fp8q.verify(output, html=tmp_path / "report.html")
    page = Page(tmp_path / "report.html")
    heats = re.findall(r"--heat:([\d.]+)", (tmp_path / "report.html").read_text(encoding="utf-8"))
    assert len(heats) == 14 and max(map(float, heats)) < 0.1
    assert "code" not in page.texts and any("Nothing stands out" in text for text in page.texts["p"])


def with_experts():
    shapes = {"gate_proj": (128, 256), "up_proj": (128, 256), "down_proj": (256, 128)}
    places = [f"model.layers.{layer}.mlp.experts.{expert}" for layer in range(2) for expert in range(2)]
    return {f"{place}.{leaf}.weight": noise(*shape) for place in places for leaf, shape in shapes.items()}


@pytest.mark.parametrize(
    ("scheme", "format", "tensors", "kind"),
    [
        ("nvfp4", "compressed-tensors", llama, "--rule"),
        ("nvfp4", "comfyui", llama, "--rule"),
        ("mxfp4", "native", with_experts, "--rule"),
        ("mxfp4", "compressed-tensors", with_experts, "--skip"),
        ("fp8-row", "compressed-tensors", llama, "--skip"),
        ("fp8-block", "fp8", llama, "--skip"),
    ],
)
def test_the_remedy_is_accepted_and_helps(tmp_path, scheme, format, tensors, kind):
    weights = tensors()
    # One tensor stands out: beside a largest value of 1, the others lie between two codes.
    spoiled = next(weight for name, weight in weights.items() if "down_proj" in name)
    spoiled.fill_({"nvfp4": 0.42, "mxfp4": 0.31}.get(scheme, 0.607))[:, ::16] = 1.0
    source, output = save(tmp_path / "model", weights, CONFIG), str(tmp_path / "output")
    command = ["quantize", str(source), "-o", output, "-s", scheme, "--format", format, "--overwrite", "--no-fsync"]
    assert main(command) == 0
    lowest = fp8q.verify(output, html=tmp_path / "report.html").tensors[0]
    flag = shlex.split(Page(tmp_path / "report.html").texts["code"][0])
    assert flag[0] == kind and main(command + flag) == 0
    assert all(t.sqnr_db > lowest.sqnr_db + 6 for t in fp8q.verify(output).tensors if t.name == lowest.name)


@pytest.mark.parametrize("checksums_only", [False, True])
@pytest.mark.parametrize(
    "name",
    ["model/config.json", "model/card.html", "model-fp8-row/card.html", "link.html", "notes.txt", "model", "no/r"],
)
def test_a_file_that_may_not_be_written_is_refused_before_the_work(tmp_path, source, capsys, name, checksums_only):
    for path in (source / "card.html", tmp_path / "notes.txt"):
        path.write_text("mine")
    output = Path(fp8q.quantize(source, fsync=False).output)
    (tmp_path / "link.html").symlink_to(output / "fp8q-manifest.json")
    before = contents(tmp_path)
    with pytest.raises(fp8q.OutputError, match=re.escape(name)):
        fp8q.verify(output, checksums_only=checksums_only, html=tmp_path / name, progress=True)
    assert contents(tmp_path) == before and "Verifying" not in capsys.readouterr().err


def test_an_earlier_report_is_replaced_even_inside_the_output(output):
    assert not fp8q.verify(output, min_sqnr=99, html=output / "report.html").ok
    assert fp8q.verify(output, html=output / "report.html").ok
    assert Page(output / "report.html").texts["span"][0] == "OK"


def test_torch_is_not_imported(tmp_path, output):
    script = "import sys, fp8q; fp8q.verify(sys.argv[1], html=sys.argv[2], device='cpu'); exit('torch' in sys.modules)"
    subprocess.run([sys.executable, "-c", script, output, tmp_path / "report.html"], check=True)


def test_a_browser_shows_names_as_text(hostile, browser):
    seen = browser("""
        const all = names(), cell = $(".heat td[data-name*=script]");
        cell.click();
        return [all, names(), cell.dataset.name, page.title, page.querySelectorAll("img, svg, b").length];
    """)
    assert seen == [[t.name for t in hostile.tensors], [seen[2]], seen[2], f"FAILED: {hostile.output}", 0]


def test_a_browser_searches_and_sorts_100000_tensors(tmp_path, output, browser):
    result = fp8q.verify(output)
    tensors = [
        replace(result.tensors[0], name=f"model.layers.{n % 500}.part{n // 500}.weight", sqnr_db=20 + n / 100)
        for n in range(100_000)
    ]
    (tmp_path / "report.html").write_bytes(render(replace(result, tensors=tensors)))
    seen = browser("""
        const seen = {range: $("#range").textContent, elements: page.querySelectorAll("*").length};
        const start = performance.now();
        $("#next").click(); seen.second = names()[0];
        sort(5); seen.best = names()[0];
        sort(0); search("PART7.weight fp8"); seen.found = [$("#range").textContent, names()[10]];
        search("absent"); seen.none = names();
        return {...seen, seconds: (performance.now() - start) / 1000};
    """)
    assert seen.pop("elements") < 10_000 and seen.pop("seconds") < 10
    assert seen == {
        "range": "1–100 of 100,007",
        "second": tensors[100].name,
        "best": tensors[-1].name,
        "found": ["1–100 of 500", "model.layers.10.part7.weight"],
        "none": [],
    }
