"""What a step must carry for a mode."""

from dataclasses import dataclass
from typing import NamedTuple


class KVShape(NamedTuple):
    """What one layer caches for one token: a key and a value, each [num_heads, head_dim]."""

    num_heads: int
    head_dim: int


@dataclass(frozen=True, kw_only=True)
class SpecMetadata:
    num_speculative_tokens: int  # the most drafts in a step; at most the configured number
    # Target layers whose input, the unnormalised residual stream, reaches `StepOutcome.taps`.
    # The number of layers names the last layer's output.
    tapped_layers: tuple[int, ...] = ()
    # One for each of `get_num_spec_layers`. Left empty, they are shaped like the target's.
    kv_shapes: tuple[KVShape, ...] = ()
