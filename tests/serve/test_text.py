"""Stops, grammars and logprobs over HTTP, with a tokenizer like Llama 2's."""

import json
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import transformers
from tokenizers import Tokenizer, decoders, models, normalizers

from support.models import tiny_model
from support.replies import preferring
from support.servers import CHAT_ROUTE, COMPLETION_ROUTE, eventually, serving, write_config

PIECES = ["</s>", "<|im_start|>", "▁", "▁Hi", "user", "A", *(f"<0x{n:02X}>" for n in range(256))]
ID = {piece: index for index, piece in enumerate(PIECES)}
CHAT = {"messages": [{"role": "user", "content": "Hi"}]}
TEMPLATE = "{% for m in messages %}{{ m.role }}: {{ m.content }}\n{% endfor %}assistant:"


def byte_id(character):
    return ID[f"<0x{ord(character):02X}>"]


def sentencepiece_tokenizer():
    core = Tokenizer(models.BPE(ID, [], byte_fallback=True))
    core.normalizer = normalizers.Sequence(
        [normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")]
    )
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()]
    core.decoder = decoders.Sequence([*steps, decoders.Strip(" ", left=1)])
    core.add_special_tokens(["<|im_start|>"])
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=core, eos_token="</s>", chat_template=TEMPLATE
    )


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    folder = tmp_path_factory.mktemp("sentencepiece")
    model = tiny_model(vocab_size=len(PIECES), max_position_embeddings=2**17)
    with torch.no_grad():  # so that `A` is always the likeliest id, and `<0x41>` the next
        model.model.embed_tokens.weight[:, 0] = 100
        model.lm_head.weight[ID["A"], 0] = 5
        model.lm_head.weight[ID["<0x41>"], 0] = 4
    model.save_pretrained(folder / "model")
    sentencepiece_tokenizer().save_pretrained(folder / "model")
    speculative = {"method": "ngram", "adaptive": False}
    config = write_config(folder, str(folder / "model"), speculative_config=speculative)
    with serving(config) as running:
        yield running


@pytest.fixture(params=[False, True], ids=["whole", "streamed"])
def generate(request, server):
    """Gives each of two choices' text and finish reason."""

    def generate(route, body):
        result = server.generate(route, body | {"n": 2, "stream": request.param})
        assert result.error is None
        return list(zip(result.texts, result.finish_reasons, strict=True))

    return generate


@pytest.mark.parametrize(
    ("route", "prompt"), [(CHAT_ROUTE, CHAT), (COMPLETION_ROUTE, {"prompt": "a"})]
)
def test_a_stop_string_may_start_with_a_special_token(generate, route, prompt):
    options = preferring(ID["A"], ID["<|im_start|>"], ID["user"], ID["▁Hi"]) | {"max_tokens": 4}
    assert generate(route, prompt | options) == [("Auser Hi", "length")] * 2
    assert generate(route, prompt | options | {"stop": "<|im_start|>user"}) == [("A", "stop")] * 2


def test_a_stop_token_inside_a_json_string_does_not_end_it(generate):
    options = preferring(byte_id('"'), ID["user"], ID["A"]) | {"stop_token_ids": [ID["user"]]}
    schema = {"type": "string", "maxLength": 6}
    for text, reason in generate(CHAT_ROUTE, CHAT | options | {"json_schema": schema}):
        assert (reason, type(json.loads(text))) == ("stop", str)


def test_a_stop_string_counts_once_the_regex_has_matched(generate):
    options = {"logit_bias": {ID["▁Hi"]: 100}, "regex": "( Hi){2,}", "stop": " "}
    assert generate(CHAT_ROUTE, CHAT | options) == [(" Hi Hi", "stop")] * 2


def test_only_a_chat_drops_the_dummy_space(generate):
    options = {"logit_bias": {ID["▁Hi"]: 100}, "max_tokens": 3}
    assert generate(CHAT_ROUTE, CHAT | options) == [("Hi Hi Hi", "length")] * 2
    assert generate(COMPLETION_ROUTE, {"prompt": "a"} | options) == [(" Hi Hi Hi", "length")] * 2


def test_a_complete_grammar_ends_before_min_tokens(generate):
    body = CHAT | {"json_schema": {"type": "boolean"}, "min_tokens": 10}
    assert set(generate(CHAT_ROUTE, body)) <= {("true", "stop"), ("false", "stop")}


@pytest.mark.parametrize("stream", [False, True])
def test_a_grammar_at_its_limit_fails_its_own_request_only(server, stream):
    def steered_to(letter):
        body = {"prompt": "a", "regex": "o{12}|x((a{100}){100}){100}", "n": 2, "stream": stream}
        return server.generate(COMPLETION_ROUTE, body | {"logit_bias": {byte_id(letter): 100}})

    with ThreadPoolExecutor() as pool:
        before, failing = pool.map(steered_to, "ox")
    assert "the grammar failed" in failing.error["message"]
    assert before.texts == steered_to("o").texts == ["o" * 12] * 2


@pytest.mark.parametrize("more", [{}, {"stream": True, "n": 2}])
def test_a_pathological_regex_is_refused_while_a_stream_runs_on(server, more):
    endless = {"prompt": "a", "max_tokens": 100000, "ignore_eos": True, "stream": True}
    with server.open(COMPLETION_ROUTE, endless) as running:
        assert running.readline().startswith(b"data: ")
        body = {"prompt": "a", "regex": "((a{100}){100}){100}"} | more
        status, text = server.fetch(COMPLETION_ROUTE, body)
        error = json.loads(text)["error"]
        assert (status, error["param"], "32,768 bytes" in error["message"]) == (400, "regex", True)
        # It never reached a step, where it would have held the stream up.
        assert server.metric("num_requests_running") == 1
        so_far = server.metric("generation_tokens_total")
        eventually(lambda: running.readline() and server.metric("generation_tokens_total") > so_far)
    eventually(lambda: server.metric("num_requests_running") == 0)


@pytest.mark.parametrize("stream", [False, True])
def test_ids_with_one_text_get_the_likeliest_logprob(server, stream):
    def first_logprobs(piece, num_top):
        body = {"prompt": "a", "max_tokens": 1, "n": 2, "stream": stream, "logprobs": num_top}
        result = server.generate(COMPLETION_ROUTE, body | {"logit_bias": {ID[piece]: 100}})
        (logprobs,) = result.logprobs[1]
        return logprobs["token_logprobs"][0], logprobs["top_logprobs"][0]

    best, _ = first_logprobs("A", 0)
    worse, _ = first_logprobs("<0x41>", 0)
    assert best > worse
    for piece in ("A", "<0x41>", "user"):
        for num_top in (1, 3):
            assert first_logprobs(piece, num_top)[1]["A"] == pytest.approx(best)
