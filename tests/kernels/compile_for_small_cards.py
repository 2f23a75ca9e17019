"""Compile attention and the GEMM, without a GPU, for cards with less shared memory than Hopper.

Each argument is a case such as `86,float32,256`: the compute capability, the dtype and the head
size. Prints a JSON line for each kernel, with the shared memory that it needs and the card's limit.
"""

import json
import sys

import torch
from compile_for_hopper import (
    COMPILED,
    SHARED_MEMORY,
    compile_instead_of_launching,
    imitate_card,
    integers,
)

from specframe_kernels.decoder import attention, gemm
from specframe_kernels.decoder.paged_rows import PagedRows, RowGroup


def call_ops(dtype, head_dim):
    group = RowGroup(integers(2), 0, 1, 1)
    rows = PagedRows(integers(1), integers(1), (group,), integers(1, 512), 16)
    cache = torch.zeros(2, 2, 32, head_dim, dtype=dtype)
    attention.paged_attention(torch.zeros(1, 16, head_dim, dtype=dtype), rows, cache)
    weight = torch.empty(2048, 4096, dtype=dtype)  # a shape with the deepest pipeline
    gemm.gemm(weight[:1], weight, None)


if __name__ == "__main__":
    compile_instead_of_launching()
    for case in sys.argv[1:]:
        capability, dtype, head_dim = case.split(",")
        imitate_card(int(capability))
        call_ops(getattr(torch, dtype), int(head_dim))
        while COMPILED:
            kernel = COMPILED.pop()
            sizes = {"shared": kernel.metadata.shared, "limit": SHARED_MEMORY[int(capability)]}
            print(json.dumps({"case": case, "name": kernel.name} | sizes), flush=True)
