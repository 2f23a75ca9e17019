"""Checks that a drafter can run inside a CUDA graph."""

import contextlib
from collections.abc import Callable
from typing import Any

import torch

from specframe.models.transformers_backend.host_syncs import watching_for_syncs
from specframe.testing.cases import Case
from specframe.testing.correctness import NotApplicable
from specframe.testing.harness import Harness, overriding


def never_syncs(harness: Harness, case: Case) -> str | None:
    tested = harness.start()
    if not tested.entry.capturable:
        raise NotApplicable("on the CPU, its drafter does not claim to be capturable")
    tested.run(case)  # like the run before a capture, which may set things up
    drafter = tested.entry.drafter
    sampler = tested.engine.spec.sampler
    watched: list[tuple[object, str]] = [(drafter, "draft"), (drafter, "run")]
    if not type(sampler).__module__.startswith("specframe."):
        watched.append((sampler, "verify"))
    findings: list[str] = []
    with contextlib.ExitStack() as stack:
        for component, method in watched:
            stack.enter_context(
                overriding(component, method, _watched(component, method, findings))
            )
        tested.run(case)
    return next(iter(findings), None)


def replay_equals_eager(harness: Harness, case: Case) -> str | None:
    device = "cuda" if torch.cuda.is_available() else "cpu"
    has_graphs = harness.platform.graph_backend(torch.device(device)) is not None
    if not has_graphs or not harness.plugin.mode.capturable:
        raise NotApplicable("it needs a GPU, and a capturable mode")
    if _is_known_to_sync(harness, case):  # a failed capture spoils every later one in the process
        raise NotApplicable("its step cannot be captured")
    results = []
    for enforce_eager in (True, False):
        tested = harness.start(
            device=device, enforce_eager=enforce_eager, platform=harness.platform
        )
        outputs = [output for _ in ("capture", "replay") for output in tested.run(case)]
        results.append([(output.stats, output.token_ids) for output in outputs])
    for eager, replayed in zip(*results, strict=True):
        if eager != replayed:
            return f"eager gives {eager}, and graphs {replayed}"
    return None


def _is_known_to_sync(harness: Harness, case: Case) -> bool:
    try:
        return never_syncs(harness, case) is not None
    except NotApplicable:
        return False


def _watched(component: object, method: str, findings: list[str]) -> Callable[..., Any]:
    original = getattr(component, method)

    def call(*arguments: Any) -> Any:
        before = dict(vars(component))
        with watching_for_syncs(findings):
            result = original(*arguments)
        findings.extend(
            f"{method} assigns self.{name}, and a replay runs no Python"
            for name, value in vars(component).items()
            if value is not before.get(name)
        )
        return result

    return call
