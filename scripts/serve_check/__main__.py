"""Quantize real and tiny models in every scheme and format, run each in an engine, and compare with the source.

Exits 1 if the engine does not serve a checkpoint whose plan names it, or if a damaged control passes.
It also does if the served KL of `fp8q eval` is far from the engine's.
"""

import argparse
import json
import shutil
import sys
import tempfile
from collections import Counter
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor, as_completed
from fnmatch import fnmatchcase
from itertools import chain
from pathlib import Path

import transformers
from huggingface_hub import snapshot_download

from scripts.serve_check import models
from scripts.serve_check.cases import CASES, REAL, REAL_GRANITE, Case
from scripts.serve_check.engines import ENGINES
from scripts.serve_check.reference import Reference
from scripts.serve_check.trial import Engine, Result, Trial, Verdict

RENAMED = (
    "A case marked 'renamed' did not run fp8q's output itself. This version knows Granite's experts only as w1, w3 and "
    "w2, so it got a copy with those names for gate_proj, up_proj and down_proj, and with the same bytes and config."
)


def parse_arguments(words: list[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m scripts.serve_check", description=__doc__)
    add = parser.add_argument
    add("globs", nargs="*", default=["*"], metavar="GLOB", help="run only the cases with such names, such as '* nvfp4'")
    add("--engine", choices=ENGINES, default="vllm")
    add("--python", default=sys.executable, help="the interpreter that the engine is installed for")
    add("--engine-options", type=json.loads, default={}, metavar="JSON", help="keyword arguments for the engine")
    add("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="the real model, as a folder or a Hub id")
    add("--granite", default="ibm-granite/granite-3.1-1b-a400m-instruct", help="the real Granite MoE, likewise")
    add("--unclaimed", action="store_true", help="also try the checkpoints whose plan does not name the engine")
    add("--jobs", type=int, default=4, help="how many engines run at once")
    add("--timeout", type=float, default=600, help="the seconds that the engine gets for each case")
    add("--logs", type=Path, default=Path("output/serve-check"), help="the folder for each case's log")
    arguments = parser.parse_args(words)

    for glob in arguments.globs:
        if not any(fnmatchcase(case.name, glob) for case in CASES):
            parser.error(f"{glob!r} matches no case. The cases are:\n" + "\n".join(case.name for case in CASES))
    if not shutil.which(arguments.python):
        parser.error(f"--python {arguments.python} is not a program.")
    return arguments


def make_reference(model: str, real_model: str | None, scratch: Path) -> Reference:
    if real_model is None:
        models.save_tiny(model, scratch / model)
        return Reference(scratch / model, models.random_prompts())
    folder = Path(real_model)
    if not folder.is_dir():
        patterns = ["*.json", "*.txt", "*.jinja", "*.safetensors"]
        folder = Path(snapshot_download(real_model, allow_patterns=patterns, ignore_patterns="*/*"))
    return Reference(folder, models.text_prompts(folder))


def run_cases(cases: list[Case], arguments: argparse.Namespace, scratch: Path) -> Iterator[Result]:
    """Yield each case's result as it finishes."""
    engine = Engine(arguments.engine, arguments.python, arguments.engine_options, arguments.timeout)
    references: dict[str, Reference] = {}
    real_models = {REAL: arguments.model, REAL_GRANITE: arguments.granite}
    pool = ThreadPoolExecutor(arguments.jobs)
    try:
        trials = {}
        for case in cases:
            if case.model not in references:
                references[case.model] = make_reference(case.model, real_models.get(case.model), scratch)
            trial = Trial(case, references[case.model], scratch, arguments.logs)
            trials[pool.submit(trial.run, engine, arguments.unclaimed)] = trial
        # The unquantized model is measured first, since its KL is taken off that of the others.
        first = [future for future, trial in trials.items() if trial.case == Case(REAL)]
        for future in chain(first, as_completed(trials.keys() - first)):
            future.result()
            trial = trials[future]
            trial.result.unquantized_kl = (trials[first[0]].result.kl or 0.0) if first else 0.0
            yield trial.measure()
            shutil.rmtree(trial.folder)
    finally:
        pool.shutdown(cancel_futures=True)


def describe(result: Result, width: int) -> str:
    name, verdict = result.case.name.ljust(width), result.verdict.value
    if reason := result.skipped or result.error:
        return f"{name}  {'':>9}  {'':>10}  {'':>7}  {'':>14}  {verdict}: {reason:.200}"
    of_eval = "" if result.eval_miss is None else f"{result.eval_kl:.4f} ({result.eval_miss:+.0%})"
    return f"{name}  {result.source_db:9.1f}  {result.decoded_db:10.1f}  {result.kl:7.4f}  {of_eval:>14}  {verdict}"


def main(words: list[str] | None = None) -> int:
    arguments = parse_arguments(words)
    cases = [case for case in CASES if any(fnmatchcase(case.name, glob) for glob in arguments.globs)]
    if any(case.checks_eval for case in cases) and Case(REAL) not in cases:
        cases.insert(0, Case(REAL))
    arguments.logs.mkdir(parents=True, exist_ok=True)

    width = max(len(case.name) for case in cases)
    print(f"{'case':{width}}  source dB  decoded dB       KL       eval's KL  verdict", flush=True)
    results = []
    with tempfile.TemporaryDirectory() as scratch:
        for result in run_cases(cases, arguments, Path(scratch)):
            print(describe(result, width), flush=True)
            results.append(result)

    verdicts = Counter(result.verdict for result in results)
    ran_on = next((result.ran_on for result in results if result.ran_on), None)
    print(f"\n{ran_on or f'{arguments.engine} ran no checkpoint'}. The logs are in {arguments.logs}.")
    if any(result.ran_on and result.case.renamed for result in results):
        print(RENAMED)
    for verdict, count in verdicts.items():
        print(f"{count:4} {verdict.value}")
    return 1 if verdicts[Verdict.FAILED] or not ran_on else 0


if __name__ == "__main__":
    transformers.logging.disable_progress_bar()
    sys.exit(main())
