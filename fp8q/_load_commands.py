"""The commands that serve or load an output."""

import shlex
from collections.abc import Collection, Sequence

from fp8q._engines import COMFYUI, SGLANG, TRANSFORMERS, VLLM
from fp8q._results import TensorReport

# By how tensor names start: a denoiser together with its VAE, and a text encoder. Any other file is a denoiser.
_COMFYUI_FOLDERS = {
    "checkpoints": ("first_stage_model.", "vae."),
    "text_encoders": ("encoder.block.", "text_model.", "model.embed_tokens.", "model.language_model."),
}


def load_commands(
    path: str, architecture: str | None, engines: Collection[str], tensors: Sequence[TensorReport]
) -> dict[str, str]:
    """By engine, with servers first. Where no engine has a command, there is one for fp8q itself."""
    model_class = architecture or "AutoModel"
    if model_class.endswith("ForCausalLM"):  # this also finds a class that comes with the model
        model_class = "AutoModelForCausalLM"
    commands = {
        VLLM: f"vllm serve {shlex.quote(path)}",
        SGLANG: f"python -m sglang.launch_server --model-path {shlex.quote(path)}",
        TRANSFORMERS: f"transformers.{model_class}.from_pretrained({path!r})",
    }
    if COMFYUI in engines:
        commands[COMFYUI] = f"cp {shlex.quote(path)}/*.safetensors ComfyUI/models/{_comfyui_folder(tensors)}/"
    known = {engine: command for engine, command in commands.items() if engine in engines}
    return known or {"fp8q": f"fp8q.load({path!r})"}


def _comfyui_folder(tensors: Sequence[TensorReport]) -> str:
    for folder, prefixes in _COMFYUI_FOLDERS.items():
        if any(tensor.name.startswith(prefixes) for tensor in tensors):
            return folder
    return "diffusion_models"
