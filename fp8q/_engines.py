"""The engines that load a checkpoint, as results and messages spell them."""

TRANSFORMERS, VLLM, SGLANG, TENSORRT, COMFYUI = "transformers", "vLLM", "SGLang", "TensorRT-LLM", "ComfyUI"
ENGINES = (TRANSFORMERS, VLLM, SGLANG, TENSORRT, COMFYUI)
