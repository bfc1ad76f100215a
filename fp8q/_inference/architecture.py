"""The class, config and tokenizer that transformers has for a checkpoint. None of the model's own code is run."""

from dataclasses import dataclass
from typing import Any

import transformers

from fp8q._checkpoint.checkpoint import Checkpoint
from fp8q._checkpoint.inventory import CONFIG
from fp8q._errors import CheckpointError
from fp8q._inference.transformers_extra import TRANSFORMERS_LOCK, first_line

# Language models behind an encoder of images or audio are in the last two. True encoder-decoders are refused.
_CLASS_MAPPINGS = (
    "MODEL_FOR_CAUSAL_LM_MAPPING",
    "MODEL_FOR_MULTIMODAL_LM_MAPPING",
    "MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING",
)
_CAUSAL_ENDINGS = ("ForCausalLM", "LMHeadModel")
# Through these, a config can have transformers run kernels from the Hub, or open weights of its choosing.
_UNTRUSTED_KEYS = ("attn_implementation", "experts_implementation", "transformers_weights")
_TOKENIZER_ENDINGS = (".json", ".jinja", ".txt", ".model", ".tiktoken", ".spm")


@dataclass(frozen=True)
class Architecture:
    model_class: Any
    config: Any
    tokenizer: Any


def find_architecture(checkpoint: Checkpoint) -> Architecture:
    with TRANSFORMERS_LOCK:
        config = read_config(checkpoint)
        return Architecture(_find_class(checkpoint, config), config, _load_tokenizer(checkpoint, config))


def read_config(checkpoint: Checkpoint) -> Any:
    label, document = checkpoint.folder.label, checkpoint.config.rewritten(None)
    model_type = document.get("model_type")
    if not isinstance(model_type, str):
        raise CheckpointError(
            f"{label}: it has no {CONFIG} with a model_type, so transformers cannot run it as a language model. "
            "Pass a language model's folder."
        )
    if model_type not in transformers.CONFIG_MAPPING:
        raise CheckpointError(
            f"{label}: transformers {transformers.__version__} does not know the model type {model_type!r}, "
            "and fp8q never runs a model's own code. Upgrade transformers."
        )
    try:
        config_class = transformers.CONFIG_MAPPING[model_type]
        return config_class.from_dict(config_class._decode_special_floats(_trusted(document)))
    except Exception as error:
        raise CheckpointError(
            f"{label}: transformers rejects its {CONFIG} ({first_line(error)}). Download or copy it again."
        ) from error


def _trusted(section: dict[str, Any]) -> dict[str, Any]:
    return {
        key: _trusted(value) if isinstance(value, dict) else value
        for key, value in section.items()
        if not any(word in key for word in _UNTRUSTED_KEYS)
    }


def _find_class(checkpoint: Checkpoint, config: Any) -> Any:
    mappings = [getattr(transformers, name) for name in _CLASS_MAPPINGS]
    candidates = [mapping[type(config)] for mapping in mappings if type(config) in mapping]
    classes = {candidate.__name__: candidate for candidate in candidates}
    # Encoders such as BERT have a causal class too, so the name that the checkpoint was saved under decides.
    saved_as = str(config.architectures[0]) if config.architectures else None
    if classes and not config.is_encoder_decoder:
        if saved_as in classes:
            return classes[saved_as]
        if saved_as is None or saved_as.endswith(_CAUSAL_ENDINGS):
            return next(iter(classes.values()))
    raise CheckpointError(
        f"{checkpoint.folder.label}: {saved_as or config.model_type} is not a causal language model, the only kind "
        "that fp8q runs on text. `fp8q quantize --scales search` and `fp8q verify` work for any model."
    )


def _load_tokenizer(checkpoint: Checkpoint, config: Any) -> Any:
    folder = checkpoint.folder
    files = [CONFIG, *(name for name in checkpoint.extras if "/" not in name and name.endswith(_TOKENIZER_ENDINGS))]
    with folder.fetching(files):
        paths = [folder.path(name) for name in files]
    remedy = "Put the model's tokenizer files, such as tokenizer.json, beside its weights."
    try:
        tokenizer = transformers.AutoTokenizer.from_pretrained(paths[0].parent, config=config, trust_remote_code=False)
        tokenizer.encode("a")  # some of its settings are first read here
    except Exception as error:
        raise CheckpointError(f"{folder.label}: no tokenizer can be loaded ({first_line(error)}). {remedy}") from error
    # With no files to read, transformers makes up a tokenizer that knows only its special tokens.
    if len(tokenizer) <= len(tokenizer.all_special_ids) + 1:
        raise CheckpointError(f"{folder.label}: it has no tokenizer. {remedy}")
    return tokenizer
