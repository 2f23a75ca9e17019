"""Building an engine for each config, and a plain baseline with the same engine settings."""

from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass

from specframe.bench.backends import Backend, EngineBackend, TransformersBackend
from specframe.bench.options import BenchOptions
from specframe.bench.simulation import ForcedAcceptance
from specframe.bench.workload import (
    MAX_UNTIMED_TOKENS,
    BenchRequest,
    GroupedPrompt,
    build_requests,
    load_prompts,
    waves,
)
from specframe.config.settings import LoadedSettings, Settings
from specframe.config.speculative import MAX_TREE_NODES
from specframe.contract.context import Target
from specframe.engine.build import LoadedTarget
from specframe.engine.input_processor import InputProcessor
from specframe.engine.start import start_engine
from specframe.engine.target import resolve_target
from specframe.errors import SpecframeError
from specframe.spec_decode.resolve import ResolvedMode, UserDrafter, resolve_cascade


@dataclass(frozen=True, kw_only=True)
class BenchConfig:
    """A config under test."""

    settings: LoadedSettings
    drafter: UserDrafter = None
    acceptance_rate: float | None = None  # forced, to simulate a drafter


@dataclass(frozen=True, kw_only=True)
class BenchCase:
    """A backend with its workload: one row of the report at each concurrency."""

    name: str
    backend: Backend
    requests: list[BenchRequest]
    baseline: str  # the name of the plain case that it is compared with
    target: Target
    is_simulated: bool
    compares_text: bool  # whether its output should equal the baseline's


def build_cases(configs: Mapping[str, BenchConfig], options: BenchOptions) -> list[BenchCase]:
    by_settings: dict[Settings, dict[str, list[ResolvedMode]]] = defaultdict(dict)
    for name, config in configs.items():
        by_settings[config.settings.engine][name] = _resolve_cascade(config, options)
    simulated = {name for name, config in configs.items() if config.acceptance_rate is not None}
    prompts = load_prompts(options)
    cases: list[BenchCase] = []
    for settings, cascades in by_settings.items():
        suffix = f" (for {next(iter(cascades))})" if len(by_settings) > 1 else ""
        cases += _cases_on_one_target(
            settings, cascades, prompts=prompts, options=options, simulated=simulated, suffix=suffix
        )
    return cases


def _resolve_cascade(config: BenchConfig, options: BenchOptions) -> list[ResolvedMode]:
    cascade = resolve_cascade(config.settings, config.drafter)
    if config.acceptance_rate is not None:
        if config.settings.engine.load_format != "dummy" or options.context is None:
            raise SpecframeError(
                "--acceptance-rate needs random weights (`load_format: dummy`) and --context"
            )
        if cascade and cascade[0].config.max_total_draft_tokens:
            raise SpecframeError("--acceptance-rate simulates chains: drop max_total_draft_tokens")
        for mode in cascade:
            mode.plugin.override(ForcedAcceptance(config.acceptance_rate))
    return cascade


def _cases_on_one_target(
    settings: Settings,
    cascades: Mapping[str, list[ResolvedMode]],
    *,
    prompts: list[GroupedPrompt],
    options: BenchOptions,
    simulated: set[str],
    suffix: str,
) -> Iterator[BenchCase]:
    """The engines share the target's weights and KV cache."""
    settings = _with_max_num_seqs(settings, max(options.concurrency))
    target = resolve_target(settings)
    input_processor = InputProcessor(target.checkpoint, target.max_model_len)
    requests = build_requests(prompts, input_processor, options)
    has_trees = any(mode.config.max_total_draft_tokens for x in cascades.values() for mode in x)
    settings = _with_num_pages(settings, requests, options, has_trees=has_trees)
    loaded = LoadedTarget(target, warns_of_small_pool=False)
    baseline = f"plain{suffix}"
    speculative = [(name, cascade) for name, cascade in cascades.items() if cascade]
    for name, cascade in [(baseline, []), *speculative]:
        is_simulated = bool(cascade) and name in simulated
        samples_alike = not cascade or cascade[0].config.acceptance == "match"
        engine = start_engine(settings, cascade, loaded=loaded)
        yield BenchCase(
            name=name,
            backend=EngineBackend(engine),
            requests=requests,
            baseline=baseline,
            target=loaded.target or target,  # which now has its ranks
            is_simulated=is_simulated,
            compares_text=(samples_alike or not options.temperature) and not is_simulated,
        )
    if options.transformers:
        yield BenchCase(
            name=f"transformers{suffix}",
            backend=TransformersBackend(target),
            requests=requests,
            baseline=baseline,
            target=target,
            is_simulated=False,
            compares_text=not (options.temperature or target.checkpoint.random_weights),
        )


def _with_max_num_seqs(settings: Settings, concurrency: int) -> Settings:
    if (settings.max_num_batched_tokens or concurrency) < concurrency:
        raise SpecframeError(f"concurrency {concurrency} exceeds max_num_batched_tokens")
    if "max_num_seqs" not in settings.model_fields_set:
        return settings.model_copy(update={"max_num_seqs": concurrency})
    if settings.max_num_seqs < concurrency:
        raise SpecframeError(f"concurrency {concurrency} exceeds max_num_seqs")
    return settings


def _with_num_pages(
    settings: Settings, requests: list[BenchRequest], options: BenchOptions, *, has_trees: bool
) -> Settings:
    """Just enough pages for the largest wave, so that several engines fit on one device."""
    if "enable_prefix_caching" in settings.model_fields_set and settings.enable_prefix_caching:
        raise SpecframeError("a benchmark repeats its prompts, so drop enable_prefix_caching")
    output_len = max(options.max_tokens, MAX_UNTIMED_TOKENS)
    if has_trees:  # whose nodes take KV rows past the output's end
        output_len += MAX_TREE_NODES + 2
    needed = max(
        sum((len(request.token_ids) + output_len) // settings.page_size + 2 for request in wave)
        for concurrency in options.concurrency
        for wave in waves(requests, concurrency)
    )
    if (settings.num_pages or needed) < needed:
        raise SpecframeError(f"the largest wave needs num_pages of {needed}")
    update = {"num_pages": settings.num_pages or needed, "enable_prefix_caching": False}
    return settings.model_copy(update=update)
