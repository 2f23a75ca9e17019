"""A whole run: check the settings, make the texts, train the head."""

import functools
import gc
import random
import time
from collections.abc import Callable
from dataclasses import replace

import torch

from specframe.config.prompt_files import FilePrompt, prompts_digest, read_prompts
from specframe.config.settings import load_settings
from specframe.contract.context import Target
from specframe.contract.training import TrainableHead
from specframe.engine.target import resolve_target
from specframe.errors import SpecframeError
from specframe.llm import LLM
from specframe.logs import log
from specframe.registry.discovery import find_plugin
from specframe.train.batches import TOKENS_PER_BATCH, Batcher
from specframe.train.budget import Budget, StepBudget, TimeBudget
from specframe.train.corpus import generate_texts
from specframe.train.folder import RunFolder, resolve_model
from specframe.train.loop import Trainer
from specframe.train.options import TrainingOptions
from specframe.train.warm_start import WarmStart

_DEFINING_OPTIONS = {"model", "init", "draft_vocab_size", "max_length", "seed"}


def train_head(options: TrainingOptions, clock: Callable[[], float] = time.monotonic) -> float:
    """Trains or resumes the head in `options.out`. Returns its held-out acceptance length."""
    plugin = find_plugin(options.method)
    if not plugin.implements("get_spec_trainable_head"):
        raise SpecframeError(f"the mode {plugin.mode.name!r} has no head to train")
    identity = options.model_dump(include=_DEFINING_OPTIONS)
    identity["model_path"] = resolve_model(options.model)
    identity["method"] = plugin.mode.name
    identity["prompts_sha256"] = options.prompts and prompts_digest(options.prompts)
    identity["init_path"] = options.init and resolve_model(options.init)
    folder = RunFolder(options.out.expanduser(), identity)
    prompts = read_prompts(options.prompts) if options.prompts and not folder.has_state else None
    arguments = {"model": options.model, "trust_remote_code": options.trust_remote_code or None}
    settings = load_settings(None, arguments).engine
    if settings.tensor_parallel_size > 1:
        raise SpecframeError("a head is trained on one device, so tensor_parallel_size must be 1")
    target = resolve_target(settings)
    vocab_size = target.checkpoint.vocab_size
    if (options.draft_vocab_size or 0) > vocab_size:
        raise SpecframeError(
            f"draft_vocab_size is {options.draft_vocab_size}; the model has {vocab_size} ids"
        )
    target = replace(target, max_model_len=min(options.max_length, target.max_model_len))
    new_head = functools.partial(
        plugin.call_hook,
        "get_spec_trainable_head",
        TrainableHead,
        target=target,
        draft_vocab_size=options.draft_vocab_size,
    )
    warm_start = None
    if options.init is not None and not folder.has_state:
        warm_start = WarmStart(options.init, target.checkpoint)
        warm_start.check_fits(new_head())
    torch.manual_seed(options.seed)
    head = new_head()
    budget: Budget = TimeBudget(60 * options.minutes)
    if options.steps is not None:
        budget = StepBudget(options.steps, TOKENS_PER_BATCH[target.device.type])

    # Once training has begun the texts are fixed: the held-out ones and the draft ids rest on them.
    if not folder.has_state:
        _make_texts(
            target, prompts=prompts, folder=folder, options=options, budget=budget, clock=clock
        )
        gc.collect()  # frees the engine and its KV cache
    texts, text_seconds = folder.load_texts()
    trainer = Trainer(
        head=head,
        batcher=Batcher(target, head.tapped_layers),
        texts=texts,
        folder=folder,
        options=options,
        clock=clock,
    )
    if warm_start is not None:
        warm_start.load_into(head)
    return trainer.train(functools.partial(budget.progress_of_training, text_seconds=text_seconds))


def _make_texts(
    target: Target,
    *,
    prompts: list[FilePrompt] | None,
    folder: RunFolder,
    options: TrainingOptions,
    budget: Budget,
    clock: Callable[[], float],
) -> None:
    texts, seconds = folder.load_texts()
    if texts and budget.progress_of_texts(texts, seconds) >= 1:
        return
    generator = random.Random(f"{options.seed} {len(texts)}")
    llm = LLM(
        options.model,
        max_model_len=target.max_model_len,
        trust_remote_code=target.checkpoint.trust_remote_code,
    )
    started = clock()
    rounds = generate_texts(
        llm,
        target,
        prompts=prompts,
        done=texts,
        generator=generator,
        progress=lambda: budget.progress_of_texts(texts, seconds),
    )
    for new in rounds:
        now = clock()
        folder.add_texts(new, now - started)
        texts = texts + new
        seconds += now - started
        started = now
        answer_tokens = sum(len(text.tokens) - text.prompt_length for text in texts)
        log.info("answering prompts", texts=len(texts), answer_tokens=answer_tokens)
