"""What each rank loads, and what is refused before any starts."""

import pytest
import torch

from specframe import Checkpoint, Drafter, SpecframeError
from specframe.core.mapping import Mapping
from specframe.engine import start
from specframe.model_loader.shards import concat_shards, split, take_shards
from specframe.models.registry import load_model
from support.hybrids import save_hybrid
from support.live_bytes import LiveBytes
from support.models import NATIVE_MIXTURES, save_tiny_model, tiny_llm
from support.quantized import save_quantized

WIDE = {"hidden_size": 256, "intermediate_size": 512, "num_key_value_heads": 4}


@pytest.fixture(autouse=True)
def _no_ranks(monkeypatch):
    monkeypatch.setattr(start, "lead", lambda *_, **__: pytest.fail("ranks were started"))


def test_fewer_heads_than_ranks_are_repeated():
    ranks = [Mapping(rank=rank, size=4) for rank in range(4)]
    axes = [concat_shards(split(each, 4), split(each, 2, width=2)) for each in ranks]
    parts = [take_shards(torch.arange(8), [axis]).tolist() for axis in axes]
    assert parts == [[0, 4, 5], [1, 4, 5], [2, 6, 7], [3, 6, 7]]


@pytest.mark.parametrize("layout", [None, "fp8 by block", "awq"])
def test_a_rank_never_holds_much_more_than_its_share(tmp_path, layout):
    options = NATIVE_MIXTURES["qwen3_moe"] | WIDE | {"moe_intermediate_size": 256}
    folder = save_tiny_model(tmp_path / "source", "qwen3_moe", **options)
    if layout:
        folder, _ = save_quantized(folder, tmp_path, layout)
    counts = []
    for mapping in (Mapping(), Mapping(rank=3, size=4)):
        with LiveBytes() as live:
            # float64, since the CPU's packed float32 weights are not tensors.
            model = load_model(
                Checkpoint(folder), torch.float64, torch.device("cpu"), 16, mapping=mapping
            )
        counts.append((live.now, live.peak))
        del model
    (whole, whole_peak), (share, share_peak) = counts
    assert 0.25 <= share / whole < 0.27
    assert share_peak / whole_peak < 0.3


@pytest.mark.parametrize(
    ("family", "options", "size", "message"),
    [
        ("llama", {}, 3, "3 does not divide num_attention_heads of .*, which is 4"),
        ("llama", {"intermediate_size": 50}, 4, "does not divide intermediate_size"),
        (
            "llama",
            {"hidden_size": 48, "num_attention_heads": 6, "num_key_value_heads": 3},
            2,
            "must divide num_key_value_heads of .*, which is 3, or be a multiple",
        ),
        (
            "qwen3_moe",
            NATIVE_MIXTURES["qwen3_moe"] | {"moe_intermediate_size": 18},
            4,
            "does not divide moe_intermediate_size",
        ),
        ("gpt2", {}, 2, "'gpt2' .* runs on the transformers backend"),
    ],
)
def test_a_model_that_cannot_be_split_is_refused(tmp_path, family, options, size, message):
    folder = save_tiny_model(tmp_path, family, **options)
    (tmp_path / "model.safetensors").unlink()
    with pytest.raises(SpecframeError, match=message):
        tiny_llm(folder, tensor_parallel_size=size)


def test_too_few_recurrent_heads_are_refused(tmp_path):
    with pytest.raises(SpecframeError, match="4 does not divide linear_num_key_heads"):
        tiny_llm(save_hybrid(tmp_path), tensor_parallel_size=4)


def test_too_few_gpus_are_refused(tiny, monkeypatch):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    monkeypatch.setattr(torch.cuda, "current_device", lambda: 0)
    with pytest.raises(SpecframeError, match="needs 2 GPUs on this machine, and torch finds 1"):
        tiny_llm(tiny, device="cuda", tensor_parallel_size=2)


def test_a_world_of_another_size_is_refused(tiny, monkeypatch):
    monkeypatch.setenv("TORCHELASTIC_RUN_ID", "test")
    monkeypatch.setenv("WORLD_SIZE", "4")
    with pytest.raises(SpecframeError, match="is 2, and torchrun's world size is 4"):
        tiny_llm(tiny, tensor_parallel_size=2)


def test_a_drafter_that_cannot_travel_is_refused(tiny):
    class Stuck(Drafter):
        state = (each for each in ())

        def draft(self, batch):
            raise NotImplementedError

    with pytest.raises(SpecframeError, match=r"cannot be pickled for them: .*generator"):
        tiny_llm(tiny, Stuck, tensor_parallel_size=2)


def test_training_is_refused(tiny, tmp_path, run, monkeypatch):
    monkeypatch.setenv("SPECFRAME_TENSOR_PARALLEL_SIZE", "2")
    status, _, err = run("train", "eagle3", "--model", tiny, "--out", tmp_path / "head")
    assert (status, "tensor_parallel_size must be 1" in err) == (2, True)
