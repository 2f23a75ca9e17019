import json

import pytest

from support.replies import PHRASES, save_chat_model, template
from support.servers import ORIGIN, serving, write_config


@pytest.fixture(scope="session")
def server(tmp_path_factory):
    """Started with vLLM's flags. A module that needs other settings has a `server` of its own."""
    folder = tmp_path_factory.mktemp("server")
    (folder / "chat.jinja").write_text("[file]" + template())
    flags = [
        *(save_chat_model(folder / "model", "special", PHRASES), "--served-model-name", "tiny"),
        *("--chat-template", folder / "chat.jinja", "--reasoning-parser", "qwen3"),
        # At an adaptive length, the counts of drafts would depend on the machine's load.
        *("--speculative-config", '{"method": "ngram", "adaptive": false}'),
        "--enable-auto-tool-choice",
        *("--max-model-len", "512", "--allowed-origins", json.dumps([ORIGIN])),
    ]
    with serving(write_config(folder, "overridden"), *flags) as running:
        yield running
