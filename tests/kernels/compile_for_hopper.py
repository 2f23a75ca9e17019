"""Compile every kernel for sm_90 without a GPU, by calling the ops with launches turned off.

The quantised GEMMs are compiled for sm_80 too. Prints a JSON line about each compiled kernel.
"""

import dataclasses
import json
import math
import re
from types import SimpleNamespace

import torch
import triton
from triton.backends.compiler import GPUTarget

import specframe_kernels as kernels
from specframe_kernels import launch
from specframe_kernels.decoder import (
    attention,
    attention_hopper,
    attention_portable,
    deferred_states,
    dense_tiling,
    dequantization,
    draft_selection,
    draft_vocab,
    experts,
    gemm,
    gemm_hopper,
    indexing,
    kv_commit,
    pointwise,
    quantized_tiling,
    quantized_weight,
    rotary,
    routing,
    token_table,
    tree_attention,
)
from specframe_kernels.decoder.paged_rows import PagedRows, RecurrentSlots, RowGroup
from specframe_kernels.delta_net.gated_norm import gated_rms_norm
from specframe_kernels.delta_net.operands import DeltaNetCache, DeltaNetWeights
from specframe_kernels.delta_net.recurrence import delta_net
from specframe_kernels.tree.candidates import gather_tree_candidates
from specframe_kernels.tree.expansion import expand
from specframe_kernels.tree.merging import MergedTrees, merge_proposals
from specframe_kernels.tree.proposals import write_proposals
from specframe_kernels.tree.selection import select
from specframe_kernels.tree.state import TreeState

VOCAB = 128256
COMPILED = []
SHARED_MEMORY = {75: 64 * 1024, 90: 227 * 1024} | dict.fromkeys((86, 89, 120), 99 * 1024)
SHARED_MEMORY[80] = SHARED_MEMORY[86]  # its code runs on sm_86 and sm_89 too, which have less


def compile_instead_of_launching():
    run = triton.JITFunction.run

    def compile_only(self, *args, grid, warmup, **options):
        COMPILED.append(run(self, *args, grid=grid, warmup=True, **options))

    triton.JITFunction.run = compile_only
    launch.TRITON_DEVICES = {"cpu"}
    imitate_card(90)


def imitate_card(capability):
    driver = SimpleNamespace(
        get_current_device=lambda: capability,  # Triton keeps one target for each device
        get_current_stream=lambda device: 0,
        get_current_target=lambda: GPUTarget("cuda", capability, 32),
    )
    triton.runtime.driver.set_active(driver)
    launch.supports_pdl = lambda device: capability >= 90
    for module in (attention_hopper, attention_portable, gemm_hopper):
        module.is_hopper = lambda device: capability == 90
    for module in (attention_portable, dense_tiling, quantized_tiling, experts):
        module.shared_memory_bytes = lambda device: SHARED_MEMORY[capability]
    for choose in (gemm.choose_tiling, gemm.choose_quantized_tiling, experts.choose_tiling):
        choose.cache_clear()


def integers(*shape):
    return torch.zeros(shape, dtype=torch.int32)


def call_sampling_ops():
    logits = torch.zeros(1, 5, VOCAB, dtype=torch.bfloat16)
    drafts = integers(1, 4)
    for options in ({"temperature": 0}, {}, {"top_k": 5}):
        info = kernels.SamplingBatchInfo.from_requests(
            [kernels.SamplingRequest(**options)], VOCAB, "cpu"
        )
        kernels.verify_match(logits, drafts, info, integers(1))
    request = kernels.SamplingRequest(top_p=0.5, min_tokens=1, constrained=True)
    bitmask = integers(1, 5, VOCAB // 32)
    info = kernels.SamplingBatchInfo.from_requests([request], VOCAB, "cpu", bitmask=bitmask)
    kernels.verify_rejection(logits, drafts, info, integers(1), torch.zeros(1, 4, VOCAB))
    kernels.process_logits(logits, info, drafts)
    kernels.count_tokens(info, integers(1, 5), integers(1))
    kernels.token_logprobs(logits, integers(1, 5), 4)
    outputs = (integers(5), integers(1, 5), integers(1), integers(1, 5))
    kernels.verify_chain_greedy(*outputs, integers(1, 5).long(), 1, 5, enable_pdl=True)
    floats = (torch.zeros(1, 5), torch.zeros(1), logits.float(), logits.float())
    kernels.chain_speculative_sampling_target_only(*outputs, *floats, enable_pdl=True)


def call_tree_ops():
    logits = torch.zeros(1, 33, VOCAB, dtype=torch.bfloat16)
    target_ids = torch.arange(8000)
    for options in ({"temperature": 0}, {"min_tokens": 1}):
        request = kernels.SamplingRequest(**options)
        info = kernels.SamplingBatchInfo.from_requests([request], VOCAB, "cpu")
        tree = TreeState(1, depth=3, width=4, device=logits.device)
        for level in range(3):
            expand(tree, logits[:, : 4 if level else 1, :8000], info, level, target_ids)
        kernels.verify_tree(logits, *select(tree, 32), info, integers(1), max_depth=3)
    greedy = kernels.SamplingBatchInfo.from_requests(
        [kernels.SamplingRequest(temperature=0)], VOCAB, "cpu"
    )
    expand(tree, logits[:, :1, :8000], greedy, level=0, target_ids=target_ids[None])
    widest = TreeState(1, depth=3, width=32, device=logits.device)
    expand(widest, logits[:, :32], info, level=1)
    table = token_table.TokenTable(integers(1, 9), integers(1), integers(1))
    for num_drafters in (1, 2):
        proposed = integers(num_drafters, 1, 65)
        chain = {"tokens": integers(1, 4), "counts": integers(1), "max_depth": 4}
        write_proposals(proposed[0], **chain, parents=None, depth_limits=integers(1))
        trees = MergedTrees.view(integers(1, 96 + num_drafters), 32)
        limits = {"vocab_size": VOCAB, "kv_capacity": 99}
        merge_proposals(trees, proposed, table=table, slots=integers(1), **limits)
    gather_tree_candidates(table, integers(1), trees.tokens, trees.parents)


def call_decoder_ops():
    for dtype, head_dim, requests in [
        (torch.bfloat16, 128, 1),
        (torch.bfloat16, 64, 300),
    ]:
        group = RowGroup(integers(requests + 1), 0, requests, 1)
        rows = PagedRows(integers(requests), integers(requests), (group,), integers(1, 512), 16)
        cache = torch.zeros(2, 2, 32, head_dim, dtype=dtype)
        norms = rotary.QKNorm(cache[:, 0, 0], 1e-6)
        qkv = torch.zeros(requests, 12, head_dim, dtype=dtype)
        cos_sin = torch.zeros(1, 2, 32)  # of the larger head, only a part is rotated
        queries = rotary.rope_and_cache(qkv, rows, cache, cos_sin, norms)
        attention.paged_attention(
            queries, rows, cache, 4096 if requests > 1 else None, softcap=50.0
        )
        block = group._replace(is_bidirectional=True, window_from_start=True)
        attention.paged_attention(queries, dataclasses.replace(rows, groups=(block,)), cache, 9)
        rotary.rope_and_cache(qkv[:, :4], rows, cache, cos_sin, norms)  # K and V alone
        tree = group._replace(ancestors=integers(requests).long())
        attention.paged_attention(queries, dataclasses.replace(rows, groups=(tree,)), cache)
    for head_dim, num_rows in [(64, 1), (128, 600), (256, 600)]:  # each tiling of Hopper's kernel
        group = RowGroup(integers(2), 0, num_rows, num_rows)
        rows = PagedRows(integers(num_rows), integers(num_rows), (group,), integers(1, 512), 16)
        queries = torch.zeros(num_rows, 6, head_dim, dtype=torch.bfloat16)
        attention.paged_attention(queries, rows, queries.new_zeros(2, 2, 32, head_dim))
    tree_attention._ancestors_and_positions(integers(1, 4), integers(1))
    kv_commit.commit_kv(
        kv_commit.KVLayers([cache]),
        page_table=integers(1, 8),
        page_size=16,
        slots=integers(1),
        base=integers(1),
        path=integers(1, 6),
        num_accepted=integers(1),
    )
    hidden = torch.zeros(2, 576, dtype=torch.bfloat16)
    pointwise.add_rms_norm(hidden, hidden, hidden[0], 1e-5)
    pointwise.silu_and_mul(hidden)
    pointwise.sum_in_order(hidden)
    pointwise.concat_rows([hidden, hidden], hidden, 1e-5)
    pointwise.concat_rows([integers(2, 3), integers(2, 1)])
    indexing.take_rows(hidden, integers(2))
    indexing.copy_rows(hidden, integers(2), hidden, integers(2).long())
    indexing.take_elements(integers(2, 9), integers(2), integers(2))
    indexing.take_elements(integers(2), integers(2), plus=3)
    table = token_table.TokenTable(integers(1, 9), integers(1), integers(1))
    token_table.gather_candidates(table, integers(1), integers(1, 4), VOCAB)
    verdict = kernels.Verdict(integers(1, 5), integers(1), integers(1).bool())
    token_table.commit_tokens(
        table, slots=integers(1), verdict=verdict, num_drafts=None, drafted_by=integers(1, 2)
    )
    draft_selection.select_drafts(
        selected=integers(1, 4),
        drafted_by=integers(1, 2),
        tokens=integers(1, 4),
        counts=None,
        drafter_index=0,
        vocab_size=VOCAB,
        is_first=True,
    )
    draft_vocab.expand_draft_logits(hidden, torch.arange(576), VOCAB)
    rings = torch.zeros(2, 16, 1152, dtype=torch.bfloat16)
    deferred_states.store_states(
        buffers=rings,
        first_stored=integers(2),
        slots=integers(2),
        positions=integers(2),
        hidden=hidden,
        aux_hidden=hidden,
    )
    weight = torch.zeros(4096, 576, dtype=torch.bfloat16)
    for rows in (1, 32, 64, 128, 512):
        gemm.gemm(weight[:rows], weight, None, gated=rows == 1)
    gemm.gemm(weight[:16], weight, weight[:, 0].contiguous(), keeps_float32=True)
    kernels.subset_logits(weight[None, :4], weight, integers(1, 576).long(), weight[:1], 512)


def call_expert_ops():
    gate_up = torch.zeros(4, 512, 256, dtype=torch.bfloat16)
    down = torch.zeros(4, 256, 256, dtype=torch.bfloat16)
    softmax = routing.RoutingRule(num_experts=4, top_k=2, renormalize=True)
    grouped = dataclasses.replace(softmax, correction_bias=torch.zeros(4), num_groups=2)
    for num_rows, rule in [(1, softmax), (256, grouped)]:
        rows = torch.zeros(num_rows, 256, dtype=torch.bfloat16)
        logits = torch.zeros(num_rows, 4)
        routes = routing.route(logits, rule)
        outputs = experts.apply_experts(rows, routes.experts, gate_up, down)
    experts.sum_experts(outputs, routes, rows, logits[:, 0])


def call_delta_net_ops():
    heads = 48
    channels = (2 * 16 + heads) * 128
    inputs = torch.zeros(4, channels + 2 * heads, dtype=torch.bfloat16)
    cache = DeltaNetCache(
        torch.zeros(2, heads, 128, 128), inputs.new_zeros(2, 6, 10336), integers(2)
    )
    weights = DeltaNetWeights(inputs.new_zeros(4, channels), torch.zeros(heads), torch.zeros(heads))
    rows = PagedRows(
        integers(4), integers(4), (RowGroup(integers(2), 0, 4, 4),), integers(1, 8), 16
    )
    recurrent = RecurrentSlots(integers(1), integers(1), snapshots=integers(1, 8))
    values = delta_net(inputs, dataclasses.replace(rows, recurrent=recurrent), cache, weights)
    gated_rms_norm(values, inputs[:, : heads * 128], values[0, 0], 1e-6)
    pointwise.sigmoid_gate(values, values)


def quantized(bits, outputs, inputs, *, group_size, has_zeros=False):
    """Four experts' matrices. With 8 bits and groups, the scales are in blocks."""
    is_by_block = bits == 8 and group_size < inputs
    shape = (4, inputs // group_size, outputs)
    return quantized_weight.QuantizedWeight(
        bits=bits,
        outputs=outputs,
        inputs=inputs,
        group_size=group_size,
        outputs_per_scale=128 if is_by_block else 1,
        codes=integers(4, outputs // 8, 16),
        scales=torch.zeros(shape, dtype=torch.float32 if is_by_block else torch.bfloat16),
        zeros=torch.zeros(shape, dtype=torch.uint8) if has_zeros else None,
    )


def call_quantized_ops(arch):
    """Each format meets a few of the tilings, since every pair would take minutes."""
    rows = torch.zeros(2048, 1024, dtype=torch.bfloat16)
    fp8_by_block = quantized(8, 4096, 1024, group_size=128)
    fp8_by_channel = quantized(8, 16384, 1024, group_size=1024)
    int4 = quantized(4, 4096, 1024, group_size=128)
    int4_with_zeros = quantized(4, 4096, 1024, group_size=32, has_zeros=True)
    gemm.gemm(rows[:64].half(), int4_with_zeros[0], None, gated=True)
    gemm.gemm(rows[:1], int4[0], None)
    experts._grouped_gemm(rows[:1], fp8_by_block, integers(1, 2), None, gated=True)
    if arch == 90:
        gemm.gemm(rows[:1], fp8_by_channel[0], None, gated=True)
        gemm.gemm(rows, fp8_by_block[0], None)
        dequantization.dequantize(int4_with_zeros[0], torch.bfloat16)
        tiles = routing.ExpertTiles(experts=integers(4), pairs=integers(4, 64))
        experts._grouped_gemm(rows[:128], int4, integers(64, 2), tiles, gated=False)


def describe(kernel):
    facts = {
        "name": kernel.name,
        "arch": kernel.metadata.target.arch,
        "shared": kernel.metadata.shared,
        "waits": "griddepcontrol.wait" in kernel.asm["ptx"] and kernel.metadata.launch_pdl,
    }
    order = re.findall(r"griddepcontrol\.(\w+)", kernel.asm["ptx"])
    facts["releases_first"] = order[:1] == ["launch_dependents"]
    code = kernel.asm["ttgir"]
    if "prmt.b32" in code and "scf.for" in code:  # it multiplies by quantised weights
        loop = code[code.index("scf.for") : code.rindex("scf.yield")]
        moved = re.findall(r"ttg\.(?:convert_layout|local_alloc|local_store) .*?<([\dx]+)x", loop)
        facts["most_moved"] = max((math.prod(map(int, x.split("x"))) for x in moved), default=0)
        facts["input_runs"] = sorted({int(x) for x in re.findall(r"kWidth = (\d+)", code)})
    return facts


if __name__ == "__main__":
    compile_instead_of_launching()
    call_sampling_ops()
    call_tree_ops()
    call_decoder_ops()
    call_expert_ops()
    call_delta_net_ops()
    call_quantized_ops(90)
    imitate_card(80)
    call_quantized_ops(80)
    for kernel in COMPILED:
        print(json.dumps(describe(kernel)))
