"""Tools, chat templates and tiny models for tests of tool calls and reasoning."""

from tokenizers import AddedToken

from support.models import byte_tokenizer, save_tiny_model

MARKERS = ["<think>", "</think>", "<tool_call>", "</tool_call>"]
# A marker is spelled in several tokens, or is an added token as in Qwen3, or is a special one.
MARKER_KINDS = ["spelled", "added", "special"]
PARSERS = ["hermes", "qwen3_coder", "llama3_json"]
USER = [{"role": "user", "content": "Hi"}]

_CALLS = {
    "hermes": '<tool_call>{"name": "{{ f.name }}", "arguments": {{ f.arguments | tojson }}}'
    "</tool_call>",
    "qwen3_coder": "<tool_call><function={{ f.name }}>{% for k, v in f.arguments.items() %}"
    "<parameter={{ k }}>{{ v }}</parameter>{% endfor %}</function></tool_call>",
    "llama3_json": '{"name": "{{ f.name }}", "parameters": {{ f.arguments | tojson }}}',
}


def template(parser="hermes"):
    """`enable_thinking` opens the reasoning or closes it. Unset, that is left to the model."""
    return (
        "{% for tool in tools or [] %}tool {{ tool.function.name }}|{% endfor %}"
        "{% if reasoning_effort %}effort {{ reasoning_effort }}|{% endif %}"
        "{% for m in messages %}{{ m.role }}{{ m.tool_call_id }}: "
        "{% if m.reasoning_content %}<think>{{ m.reasoning_content }}</think>{% endif %}"
        "{{ m.content }}{% for f in m.tool_calls | map(attribute='function') %}"
        f"{_CALLS[parser]}"
        "{% endfor %}|{% endfor %}"
        "{% if add_generation_prompt %}assistant:{% if enable_thinking is defined %}"
        "<think>{{ '\\n' if enable_thinking else '</think>\\n' }}{% endif %}{% endif %}"
    )


def tool(name, required=(), **properties):
    parameters = {"type": "object", "properties": properties, "required": list(required)}
    return {"type": "function", "function": {"name": name, "parameters": parameters}}


# Every value is bounded, so that a random model finishes its calls.
WEATHER = tool(
    "weather",
    required=["city", "days"],
    city={"type": "string", "maxLength": 5},
    days={"type": "integer", "minimum": 1, "maximum": 9},
    unit={"enum": ["C", "F"]},
    hourly={"type": "boolean"},
)
CLOCK = {"type": "function", "function": {"name": "clock"}}
TOOLS = [WEATHER, CLOCK]
# Tokens of the shared server's model. With a tag before and after them, they are two calls.
FIRST = '\n{"name": "weather", "arguments": {"city": " Oslo", "days": 2}}\n</tool_call>\n'
SECOND = '<tool_call>\n{"name": "clock", "arguments": {}}\n'
PHRASES = ["Why", "Sure.", "Sunny.", FIRST, SECOND]


def marker_tokenizer(kind, phrases=()):
    """Each of `phrases` is one token, so that `preferring` can script a reply."""
    tokenizer = byte_tokenizer()
    if kind != "spelled":
        tokenizer.add_tokens([AddedToken(text, special=kind == "special") for text in MARKERS])
    tokenizer.add_tokens(list(phrases))
    tokenizer.chat_template = template()
    return tokenizer


def save_chat_model(folder, kind="added", phrases=()):
    tokenizer = marker_tokenizer(kind, phrases)
    return save_tiny_model(folder, tokenizer=tokenizer, max_position_embeddings=1024)


def preferring(*ids):
    """Options under which the model says each of these ids once, in order."""
    bias = {token: 100 * (len(ids) - place) + 500 for place, token in enumerate(ids)}
    return {"temperature": 0, "logit_bias": bias, "presence_penalty": 10000}
