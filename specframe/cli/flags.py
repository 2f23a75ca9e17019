"""The flags that choose a model and a mode, for the commands that run one."""

from pathlib import Path
from typing import Annotated, Any

from typer import Option

Model = Annotated[str | None, Option(help="A hub name or a folder.")]
Config = Annotated[Path | None, Option(help="A YAML, TOML or JSON config file.")]
Method = Annotated[
    str | None, Option(help="The mode; see `specframe modes`. `none` is plain decoding.")
]
TensorParallelSize = Annotated[
    int | None, Option("--tensor-parallel-size", "-tp", help="The GPUs that share the model.")
]
TrustRemoteCode = Annotated[
    bool, Option("--trust-remote-code", help="Run the Python code that a model ships with.")
]


def as_arguments(model: str | None, method: str | None, trust_remote_code: bool) -> dict[str, Any]:
    """The flags as arguments of `load_settings`. None leaves a setting to the other sources."""
    return {
        "model": model,
        "speculative_config": None if method is None else {"method": method},
        "trust_remote_code": trust_remote_code or None,
    }
