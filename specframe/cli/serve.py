"""`specframe serve`: its flags."""

import importlib.util
from typing import Annotated

from typer import Argument, Option

from specframe.cli import flags
from specframe.errors import SpecframeError

# An engine setting that is None is left to the config file and the variables.
_Text = str | None
_Count = int | None
_Switch = bool | None


def serve(
    model_tag: Annotated[_Text, Argument(metavar="[MODEL]", help="The same as --model.")] = None,
    model: flags.Model = None,
    config: flags.Config = None,
    method: flags.Method = None,
    host: Annotated[str, Option(help="The address to listen on.")] = "127.0.0.1",
    port: Annotated[int, Option(min=0, max=65535, help="0 takes any free port.")] = 8000,
    api_key: Annotated[
        str | None, Option(help="Required of clients. Default: $SPECFRAME_API_KEY.")
    ] = None,
    served_model_name: Annotated[str | None, Option(help="Default: the model's own.")] = None,
    max_queue: Annotated[int, Option(help="Choices that may wait for a slot.")] = 1024,
    drain_seconds: Annotated[int, Option(min=0, help="For open requests, after SIGTERM.")] = 120,
    trust_remote_code: flags.TrustRemoteCode = False,
    allowed_origins: Annotated[
        _Text, Option(help="Turns CORS on for these origins: a JSON list, or separated by commas.")
    ] = None,
    chat_template: Annotated[_Text, Option(help="A Jinja file, in place of the model's.")] = None,
    tool_call_parser: Annotated[
        _Text, Option(help="hermes, qwen3_coder or llama3_json. Default: by the chat template.")
    ] = None,
    reasoning_parser: Annotated[_Text, Option(help="qwen3 or deepseek_r1.")] = None,
    enable_auto_tool_choice: Annotated[
        bool, Option("--enable-auto-tool-choice", help="For vLLM's commands; it is always on.")
    ] = False,
    speculative_config: Annotated[_Text, Option(help="The config's block, as JSON.")] = None,
    dtype: Annotated[_Text, Option(help="auto, bfloat16, float16, float32 or float64.")] = None,
    device: Annotated[_Text, Option(help="auto, cpu, cuda or cuda:N.")] = None,
    load_format: Annotated[_Text, Option(help="auto, or dummy for random weights.")] = None,
    quantization: Annotated[_Text, Option(help="fp8 quantizes a 16-bit model as it loads.")] = None,
    revision: Annotated[_Text, Option(help="The model's branch, tag or commit.")] = None,
    tokenizer: Annotated[_Text, Option(help="A hub name or a folder.")] = None,
    hf_overrides: Annotated[_Text, Option(help="Changes to config.json, as JSON.")] = None,
    seed: Annotated[_Count, Option(help="Makes requests without a seed repeatable.")] = None,
    max_model_len: Annotated[_Count, Option(help="The most tokens of a request.")] = None,
    max_num_seqs: Annotated[_Count, Option(help="The most requests in a batch.")] = None,
    max_num_batched_tokens: Annotated[_Count, Option(help="A step's token budget.")] = None,
    page_size: Annotated[
        _Count, Option("--block-size", "--page-size", help="Tokens in a KV cache page.")
    ] = None,
    num_pages: Annotated[
        _Count, Option("--num-gpu-blocks-override", "--num-pages", help="Pages in the KV cache.")
    ] = None,
    gpu_memory_utilization: Annotated[
        float | None, Option(help="The share of the GPU's memory to use, weights included.")
    ] = None,
    tensor_parallel_size: flags.TensorParallelSize = None,
    enable_prefix_caching: Annotated[_Switch, Option(help="Default: on.")] = None,
    enforce_eager: Annotated[_Switch, Option(help="Turn CUDA graphs off.")] = None,
    reproducible: Annotated[_Switch, Option(help="Use batch-invariant GEMMs.")] = None,
) -> None:
    """Serve an OpenAI-compatible API."""
    given = dict(locals())
    if model_tag is not None and model is not None:
        raise SpecframeError("give the model once, as MODEL or as --model")
    if method is not None and speculative_config is not None:
        raise SpecframeError("give either --method or --speculative-config")
    if not all(map(importlib.util.find_spec, ("fastapi", "uvicorn", "prometheus_client"))):
        raise SpecframeError(
            "serving needs the `serve` extra; run: pip install fastapi uvicorn prometheus-client"
        )
    from specframe.config.settings import Settings
    from specframe.config.validation import validate
    from specframe.serve.options import ServeOptions
    from specframe.serve.server import run_server

    arguments = flags.as_arguments(model_tag or model, method, trust_remote_code)
    for name in Settings.model_fields.keys() & (given.keys() - {"trust_remote_code"}):
        if given[name] is not None:
            arguments[name] = given[name]
    options = {
        "config": config,
        "arguments": arguments,
        "api_key": api_key,
        "served_model_name": served_model_name,
        "max_queue": max_queue,
        "allowed_origins": [] if allowed_origins is None else allowed_origins,
    }
    run_server(validate(ServeOptions, options), host, port, drain_seconds)
