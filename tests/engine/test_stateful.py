"""Any order of admitting, stepping, aborting and preempting, against one request at a time."""

import pytest
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import (
    RuleBasedStateMachine,
    initialize,
    invariant,
    precondition,
    rule,
    run_state_machine_as_test,
)

from specframe import SamplingParams
from support.drafters import Scripted
from support.graphs import WITH_GRAPHS
from support.heads import save_untrained_head
from support.models import assert_all_pages_free, start_llm, tiny_llm
from support.policy import choose_lengths

LIMIT = 40
PARAMS = st.builds(
    SamplingParams,
    seed=st.integers(0, 3),
    max_tokens=st.sampled_from([3, 9, 20, None]),
    min_tokens=st.sampled_from([0, 3]),
    temperature=st.sampled_from([0, 1, 9]),
    top_p=st.sampled_from([1, 0.8]),
    frequency_penalty=st.sampled_from([0, 0.7]),
    repetition_penalty=st.sampled_from([1, 1.2]),
    logit_bias=st.sampled_from(
        [None, {65: 99.0, 66: 99.0}, {65: 99.0, 261: 99.0, 103: 99.0, 0: 90.0}]
    ),
    logprobs=st.sampled_from([None, 2]),
    stop=st.sampled_from([None, "abb", ["é", "ba"]]),
    regex=st.sampled_from([None, None, "[ab]{4,9}c?"]),
)
# Few ids, so that prompts share prefixes and lookups hit.
PROMPTS = st.builds(
    lambda shared, own: [65, 66] * shared + own,
    st.integers(0, 14),
    st.lists(st.sampled_from([65, 66, 7]), min_size=1, max_size=11),
)


@pytest.mark.parametrize("with_graphs", [False, True])
def test_the_engine_as_a_state_machine(tiny, tmp_path, with_graphs):
    plain = tiny_llm(tiny, max_model_len=LIMIT, enable_prefix_caching=False)
    itself = {"method": "draft_target", "model": tiny}
    head = {"method": "eagle3", "model": save_untrained_head("eagle3", tiny, tmp_path)}
    user, ngram = {"method": "user_provided"}, {"method": "ngram", "prompt_lookup_min": 2}
    cascades = [None, [user], [itself], [ngram | {"is_public_pool": True}, head], [head, user]]

    class Machine(RuleBasedStateMachine):
        @initialize(
            cascade=st.sampled_from(cascades),
            overlap=st.booleans(),
            page_size=st.sampled_from([1, 4, 7]),
            spare_pages=st.integers(0, 12),
            budget=st.sampled_from([3, 11, 64]),
        )
        def start(self, cascade, overlap, page_size, spare_pages, budget):
            drafter = Scripted(lambda t, k: t[-2:][:k]) if user in (cascade or ()) else None
            self.llm = start_llm(
                platform=WITH_GRAPHS if with_graphs else None,
                folder=tiny,
                drafter=drafter,
                speculative_config=cascade,
                device="cpu",
                dtype="float64",
                max_model_len=LIMIT,
                max_num_seqs=3,
                max_num_batched_tokens=budget,
                page_size=page_size,
                num_pages=-(-LIMIT // page_size) + spare_pages,
            )
            self.engine, self.open, self.cascade = self.llm._engine, {}, cascade
            self.engine.overlap = overlap
            choose_lengths(self.engine, lambda: self.k)
            self.k = 4 if cascade else 0

        @rule(prompt=PROMPTS, params=PARAMS)
        def admit(self, prompt, params):
            request = self.llm._make_request(prompt, params, is_chat=False)
            self.open[request] = (plain.generate([prompt], params)[0], [])
            self.engine.add(request)

        @precondition(lambda self: self.open)
        @rule(k=st.sampled_from([0, 0, 1, 4]), count=st.integers(1, 6))
        def step(self, k, count):
            self.k = k if self.cascade else 0
            for _ in range(count):
                self.engine.step()

        @precondition(lambda self: self.open)
        @rule(data=st.data())
        def abort(self, data):
            self.engine.abort(list(self.open)[data.draw(st.integers(0, len(self.open) - 1))])

        @precondition(lambda self: self.engine.scheduler.running)
        @rule()
        def preempt(self):
            self.engine.preempt_all()

        @invariant()
        def streams_follow_plain_decoding(self):
            self.engine.scheduler.audit()
            for request, (expected, pieces) in list(self.open.items()):
                pieces += filter(None, [request.output.take_piece()])
                tokens = [token for piece in pieces for token in piece.token_ids]
                assert tokens == expected.token_ids[: len(tokens)]
                text, output = "".join(piece.text for piece in pieces), request.output.result
                if output is None:
                    assert expected.text.startswith(text)
                    continue
                del self.open[request]
                if output.finish_reason != "abort":
                    self.check_whole(output, text, expected)

        def check_whole(self, output, text, expected):
            assert (text, output.text, output.error) == (
                expected.text,
                expected.text,
                expected.error,
            )
            assert (output.token_ids, output.finish_reason) == (
                expected.token_ids,
                expected.finish_reason,
            )
            for ours, theirs in zip(output.logprobs or (), expected.logprobs or (), strict=True):
                assert ours == pytest.approx(theirs)
            stats = output.stats
            assert stats.accepted <= stats.drafted
            assert 0 <= stats.steps + stats.accepted - len(output.token_ids) <= 1

        def teardown(self):
            if hasattr(self, "open"):
                for _ in range(len(self.open) * 3 * LIMIT):
                    if self.engine.has_requests:
                        self.engine.step()
                self.streams_follow_plain_decoding()
                assert_all_pages_free(self.llm)

    options = {"max_examples": 30, "stateful_step_count": 20, "deadline": None}
    run_state_machine_as_test(
        Machine, settings=settings(derandomize=True, database=None, **options)
    )
