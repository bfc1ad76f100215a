"""Which of a folder's other files are copied to an output, and why the rest are not. Names and sizes decide."""

import re
from collections.abc import Collection
from typing import NamedTuple

from fp8q._checkpoint.folder import HIDDEN, OWN_FILES, Folder, leaves_folder

SECRET = "a secret"
LOG = "a log"
TRAINING_STATE = "training state"
OTHER_WEIGHTS = "another form of the weights"
OLD_QUANTIZATION = "a description of the source's quantization"
REWRITTEN = "the output has its own"
UNSAFE_NAME = "a name that leads out of the folder on Windows"


class _Rule(NamedTuple):
    """Patterns for a file's own name, and for the name of any folder that it is in."""

    reason: str
    files: str
    folders: str = ""


# The first that matches wins. Case is ignored.
_RULES = (
    _Rule(
        SECRET,
        files=r"\.env.*|.*\.(env|pem|key|ppk|p12|pfx|jks|keystore|kdbx|token)|id_(rsa|dsa|ecdsa|ed25519).*"
        r"|[._]netrc|\.pypirc|kaggle\.json|stored_tokens|token(\.txt|\.json)?"
        r"|(.*[._-])?((hf|hub|huggingface|access|auth|api|github|wandb)[._-]?(token|key)s?"
        r"|secrets?|credentials?|passwords?|service[_-]?account)([._-].*)?(?<!\.py)",
        folders=r"secrets?|credentials?",
    ),
    _Rule(HIDDEN, files=r"\..*"),
    _Rule(
        LOG,
        files=r".*\.(log|out|err)([._-]?\d+)?(\.gz)?|.*\.(wandb|tfevents\..*|[oe]\d{3,})|trainer_state\.json"
        r"|(.*[._-])?(logs?|logging|stdout|stderr)(\.(txt|jsonl?|csv))?|logs?[._-].*\.txt",
        folders=r"wandb|runs|(.*[_-])?logs?|mlruns|tensorboard|swanlog",
    ),
    _Rule(
        TRAINING_STATE,
        files=r"(optimizer|scheduler|scaler|rng_state|random_states|training_args)(_\d+)?\.(pt|pth|bin|pkl)",
        folders=r"(tmp-)?checkpoint-\d+|global_step_?\d+",
    ),
    _Rule(OTHER_WEIGHTS, files=r".*\.(gguf|ggml|llamafile|safetensors\.(bak|old|orig|tmp|part|incomplete))"),
)

# A file of these kinds may repeat the model, or be a part that it needs, such as a head, a codec or its voices.
TENSOR_FILE = re.compile(
    r".*\.(safetensors|bin|pt|pth|ckpt|pkl|gguf|ggml|onnx|onnx[._]data(_\d+)?|h5|msgpack|ot|tflite|nemo|mlmodel)"
    r"(\.index(\.\w+)?\.json)?",
    re.IGNORECASE,
)
_WHOLE_MODEL = re.compile(
    r"((diffusion_)?(pytorch|flax)_|tf_|rust_|openvino_|best_|final_)?(model|weights|checkpoint|state_dict|last)"
    r"([._-](\d|fp|bf|int|q|ema|non_ema|final|best).*)?\.[a-z_.\d]+"
    r"|consolidated.*|mp_rank_.*|.*-\d+-of-\d+.*|.*\.index(\.\w+)?\.json",
    re.IGNORECASE,
)
_FOR_LOADERS = re.compile(r".*\.(json|py|jinja|model|tiktoken|md)|.*(vocab|merges|token).*", re.IGNORECASE)
_EXPORT_FOLDERS = ("original", "metal", "onnx", "openvino", "coreml")
_LEAST_SHARE = 0.4  # of the model's size: a 16-bit copy of an fp32 model has half


def sort_out(folder: Folder, read: Collection[str], model_bytes: int) -> tuple[list[str], dict[str, str]]:
    """Of the files not in `read`: the names to copy, and the reason for each one that is left behind."""
    copied = []
    left_behind = dict(folder.unlisted)
    for name in folder.sizes:
        if name in read or name in OWN_FILES:
            continue
        if reason := reason_by_name(name):
            left_behind[name] = reason
        elif leaves_folder(name):
            left_behind[name] = UNSAFE_NAME
        elif TENSOR_FILE.fullmatch(name) and _repeats_the_model(folder, name, model_bytes):
            left_behind[name] = OTHER_WEIGHTS
        else:
            copied.append(name)
    return copied, left_behind


def reason_by_name(name: str) -> str | None:
    *folders, file = name.lower().split("/")
    for rule in _RULES:
        if re.fullmatch(rule.files, file) or any(re.fullmatch(rule.folders, part) for part in folders if part):
            return rule.reason
    return None


def may_be_needed(name: str) -> bool:
    """Whether this is a kind of file that loaders or the Hub read."""
    return bool(_FOR_LOADERS.fullmatch(name) or TENSOR_FILE.fullmatch(name))


def _repeats_the_model(folder: Folder, name: str, model_bytes: int) -> bool:
    parent, _, file = name.rpartition("/")
    share = folder.sizes[name] / model_bytes
    if not parent:
        return bool(_WHOLE_MODEL.fullmatch(file)) or share >= _LEAST_SHARE
    if parent.partition("/")[0] in _EXPORT_FOLDERS:
        return True
    if ".safetensors" in file or not _WHOLE_MODEL.fullmatch(file):
        return False
    # A subfolder's own model is needed in one form. Its pickle stays behind where there are safetensors too.
    converted = any(f"{parent}/model.safetensors{ending}" in folder.sizes for ending in ("", ".index.json"))
    return converted or 0.95 < share < 1.05
