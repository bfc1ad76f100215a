"""Faults that headers and the config show, and that make a loader fail or compute garbage."""

from collections import defaultdict

from fp8q._checkpoint.weights import Quantized, module_name, scheme_name
from fp8q._formats.reading import Model
from fp8q._planning.decisions import survey
from fp8q._planning.selection import CONV1D
from fp8q._planning.sets import scheme_set
from fp8q._text import listed


def find_faults(model: Model) -> list[str]:
    faults = list(model.faults.values())
    if not (model.format and model.reader and model.format.needs_config):
        return faults
    config = model.checkpoint.config
    sets: dict[str, dict[str, list[str]]] = defaultdict(lambda: defaultdict(list))
    for decision in survey(model.weights, config):
        weight, keep = decision.weight, decision.keep
        if isinstance(weight, Quantized):
            if keep is CONV1D:
                faults.append(f"{weight.name} is quantized, but it is a Conv1D: loaders drop its scale")
        elif (
            len(weight.shape) == 2
            and (keep is None or keep.linear)
            and model.reader.expects_codes(module_name(weight.name))
        ):
            faults.append(f"{weight.name} is a dense linear, but the ignore list in config.json lacks it")
        if keep is None or keep.matrix:
            sets[scheme_set(weight.name, decision.stack)][scheme_name(weight) or "dense"].append(weight.name)
    for name, by_scheme in sets.items():
        if len(by_scheme) > 1:
            members = "; ".join(f"{listed(names, 2)}: {scheme}" for scheme, names in by_scheme.items())
            faults.append(f"the fused set {name} is partly quantized, or in more than one scheme ({members})")
    tied = config.document.get("tie_word_embeddings") and "lm_head.weight" not in model.checkpoint.tensors
    causal = "ForCausalLM" in str(config.document.get("architectures"))
    if tied and causal and model.format.scales_in_model_dtype and model.reader.expects_codes("lm_head"):
        faults.append("lm_head is tied and so has no scale, but the ignore list in config.json lacks it")
    return faults
