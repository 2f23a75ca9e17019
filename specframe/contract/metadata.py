"""What a step must carry for a mode."""

from dataclasses import dataclass

from specframe.config.speculative import MAX_DRAFTS
from specframe.core.cache_spec import CacheSpec


@dataclass(frozen=True, kw_only=True)
class SpecMetadata:
    # The most that the mode can draft in a step. The engine lowers it to the configured number.
    num_speculative_tokens: int = MAX_DRAFTS
    # Target layers whose input, the unnormalised residual stream, reaches `StepOutcome.taps`.
    # The number of layers names the last layer's output.
    tapped_layers: tuple[int, ...] = ()
    # One for each KV layer. Left empty, any that `get_num_spec_layers` asks for are the target's.
    # For a whole draft model, give `Target.cache_specs_of` it.
    kv_shapes: tuple[CacheSpec, ...] = ()
    # The positions that `draft` may write KV at, from the last token on. Any mode gets two more
    # than its drafts, so only a longer block needs this.
    num_lookahead_tokens: int = 0
