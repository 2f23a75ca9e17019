"""What /metrics reports."""

from collections.abc import Iterator

from prometheus_client import CollectorRegistry, Counter, Histogram
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from specframe.serve.messages import Ending, Gauges

_SECONDS = [round(digit * 10.0**power, 4) for power in range(-4, 3) for digit in (1, 2.5, 5)]
_BY_DRAFTER = {
    "num_drafts": "Proposals, each for one request in one step.",
    "num_draft_tokens": "Tokens proposed.",
    "num_accepted_tokens": "Proposed tokens that were emitted.",
}


class Metrics(Collector):
    def __init__(self) -> None:
        self.gauges, self.registry = Gauges(), CollectorRegistry()
        self.registry.register(self)
        self.prompt_tokens = self._counter("prompt_tokens", "Prompt tokens admitted.")
        self.finished = self._counter("requests_finished", "Choices that ended.", "reason")
        self.time_to_first_token = self._histogram("time_to_first_token", "From arrival.")
        self._cached = self._counter("prefix_cache_hits", "Prompt tokens that were not computed.")
        self._generated = self._counter("generation_tokens", "Tokens of choices that ended.")
        self._latency = self._histogram("e2e_request_latency", "From arrival to the last token.")
        self._per_token = self._histogram("time_per_output_token", "A choice's mean, once begun.")

    def record_ending(self, ending: Ending, seconds: float, decoding_seconds: float) -> None:
        self.finished.labels(ending.reason).inc()
        self._cached.inc(ending.cached_tokens)
        self._generated.inc(ending.tokens)
        self._latency.observe(seconds)
        if ending.tokens > 1:
            self._per_token.observe(decoding_seconds / (ending.tokens - 1))

    def collect(self) -> Iterator[Metric]:
        """The engine's own figures, as it last reported them."""
        gauges = self.gauges
        for name, meaning, value in [
            ("num_requests_running", "Choices that hold a slot.", gauges.running),
            ("num_requests_waiting", "Choices in the queue.", gauges.waiting),
            ("kv_pages", "Pages in the KV pool.", gauges.pages),
            ("kv_pages_free", "Pages that no request holds.", gauges.free_pages),
        ]:
            yield GaugeMetricFamily(f"specframe:{name}", meaning, value)
        yield CounterMetricFamily(
            "specframe:num_preemptions", "For want of pages.", gauges.preemptions
        )
        for name, meaning in _BY_DRAFTER.items():
            family = CounterMetricFamily(
                f"specframe:spec_decode_{name}", meaning, labels=["drafter"]
            )
            for drafter, counts in gauges.drafters:
                family.add_metric([drafter], counts[name])
            yield family
        name, labels = "num_accepted_tokens_per_pos", ["drafter", "position"]
        family = CounterMetricFamily(f"specframe:spec_decode_{name}", "By position.", labels=labels)
        for drafter, counts in gauges.drafters:
            for position, count in enumerate(counts[name]):
                family.add_metric([drafter, str(position)], count)
        yield family

    def _counter(self, name: str, meaning: str, *labels: str) -> Counter:
        return Counter(f"specframe:{name}", meaning, labels, registry=self.registry)

    def _histogram(self, name: str, meaning: str) -> Histogram:
        return Histogram(
            f"specframe:{name}_seconds", meaning, buckets=_SECONDS, registry=self.registry
        )
