"""Imported by vLLM's worker in beside_vllm.py, so that a random EAGLE-3 head keeps its own LM head.

vLLM learns of that head from the weights' names. With dummy weights it would draft through the
target's, which is four times as large.
"""

from vllm.model_executor.models.llama_eagle3 import Eagle3LlamaForCausalLM

Eagle3LlamaForCausalLM.has_own_lm_head = True


class WorkerExtension:
    """vLLM asks for a class."""
