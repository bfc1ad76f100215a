"""Run one checkpoint in one engine: `python engines.py ENGINE CHECKPOINT PROMPTS.npz ANSWER.npz OPTIONS_JSON`.

Engines pin their own torch, so this file may run in another environment, and imports nothing from the project.

Each engine's function takes `prompts` [P, T] and `candidates` [P, C], both token ids. It returns [P, T - 1, C]: the
log-probability of each of a prompt's candidates after each of its tokens but the last.
"""

import json
import os
import sys
from importlib.metadata import version
from typing import Any

import numpy as np
import torch

# The engines then send no usage reports, and their processes talk over the loopback interface.
LOCAL_ONLY = {
    "HF_HUB_OFFLINE": "1",
    "VLLM_NO_USAGE_STATS": "1",
    "VLLM_HOST_IP": "127.0.0.1",
    "SGLANG_HOST_IP": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo",
    "NCCL_SOCKET_IFNAME": "lo",
}
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


def select(logits: torch.Tensor, candidates: np.ndarray) -> np.ndarray:
    """From logits [T, vocabulary], the log-probabilities [T, C] of the candidates."""
    return logits.float().log_softmax(-1)[:, candidates.tolist()].cpu().numpy()


@torch.no_grad()
def run_model(model: torch.nn.Module, prompts: np.ndarray, candidates: np.ndarray) -> np.ndarray:
    model.to(DEVICE)
    answers = []
    for prompt, wanted in zip(prompts, candidates, strict=True):
        logits = model(torch.tensor(prompt, device=DEVICE)[None]).logits[0, :-1]
        answers.append(select(logits, wanted))
    return np.stack(answers)


def model_class(checkpoint: str | os.PathLike[str]) -> Any:
    """The class that the config names. `AutoModelForCausalLM` has none for some models with a vision tower."""
    import transformers

    return getattr(transformers, transformers.AutoConfig.from_pretrained(checkpoint).architectures[0])


def run_transformers(checkpoint: str, prompts: np.ndarray, candidates: np.ndarray, **options: Any) -> np.ndarray:
    model = model_class(checkpoint).from_pretrained(checkpoint, **options)
    return run_model(model, prompts, candidates)


def run_vllm(checkpoint: str, prompts: np.ndarray, candidates: np.ndarray, **options: Any) -> np.ndarray:
    os.environ["VLLM_ENABLE_V1_MULTIPROCESSING"] = "0"  # the hook below must run in this process
    from vllm import LLM, SamplingParams
    from vllm.model_executor.layers.logits_processor import LogitsProcessor

    length = prompts.shape[1]
    defaults = {
        "skip_tokenizer_init": True,
        "language_model_only": True,
        "enforce_eager": True,
        "enable_prefix_caching": False,
        "max_model_len": 2 * length,
        "max_num_batched_tokens": 2 * length,
        "max_num_seqs": 1,
        # Little memory, so that many engines fit on one GPU.
        "gpu_memory_utilization": 0.02,
        "kv_cache_memory_bytes": 2**28,
    }
    engine = LLM(checkpoint, **defaults | options)

    # vLLM returns only the likeliest tokens of a prompt, so take the logits from the module that computes them.
    calls: list[torch.Tensor] = []

    def add_hook(model: torch.nn.Module) -> None:
        for module in model.modules():
            if isinstance(module, LogitsProcessor):
                module.register_forward_hook(lambda _module, _inputs, logits: calls.append(logits.clone()))

    engine.apply_model(add_hook)
    sampling = SamplingParams(max_tokens=1, prompt_logprobs=0, detokenize=False)
    answers = []
    for prompt, wanted in zip(prompts, candidates, strict=True):
        calls.clear()
        engine.generate({"prompt_token_ids": prompt.tolist()}, sampling, use_tqdm=False)
        logits = max(calls, key=len)  # the other call is for the one sampled token
        answers.append(select(logits[: length - 1], wanted))
    return np.stack(answers)


def run_sglang(checkpoint: str, prompts: np.ndarray, candidates: np.ndarray, **options: Any) -> np.ndarray:
    from sglang import Engine

    length = prompts.shape[1]
    defaults = {
        "skip_tokenizer_init": True,
        "disable_cuda_graph": True,
        "disable_radix_cache": True,
        "context_length": 2 * length,
        # Little memory, so that many engines fit on one GPU.
        "max_total_tokens": 8 * length,
        "max_running_requests": 2,
    }
    answers = []
    with Engine(model_path=checkpoint, **defaults | options) as engine:
        for prompt, wanted in zip(prompts, candidates, strict=True):
            reply = engine.generate(
                input_ids=prompt.tolist(),
                sampling_params={"max_new_tokens": 1, "temperature": 0},
                return_logprob=True,
                logprob_start_len=0,
                token_ids_logprob=wanted.tolist(),
            )
            positions = reply["meta_info"]["input_token_ids_logprobs"][1:]  # nothing predicts the first token
            answers.append([[logprob for logprob, *_ in position] for position in positions])
    return np.array(answers, dtype=np.float32)


ENGINES = {"vllm": run_vllm, "sglang": run_sglang, "transformers": run_transformers}


def main(engine: str, checkpoint: str, prompts_file: str, answer_file: str, options: str) -> None:
    os.environ.update(LOCAL_ONLY)
    logprobs = ENGINES[engine](checkpoint, **np.load(prompts_file), **json.loads(options))
    hardware = torch.cuda.get_device_name() if DEVICE == "cuda" else "a CPU"
    np.savez(answer_file, logprobs=logprobs, ran_on=f"{engine} {version(engine)} on {hardware}")


if __name__ == "__main__":
    main(*sys.argv[1:])
