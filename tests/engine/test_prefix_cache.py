from dataclasses import replace

import pytest

from specframe import Drafter, Drafts
from support.heads import NARROW, record_rounds, save_untrained_head
from support.models import assert_all_pages_free, count_rows, ids, random_prompts, tiny_llm
from support.policy import choose_lengths

HISTORY, QUESTION, OTHER = random_prompts([41, 6, 30])


def test_a_second_turn_computes_only_what_is_new(tiny):
    warm, cold = tiny_llm(tiny, page_size=4), tiny_llm(tiny, enable_prefix_caching=False)
    second_turn = HISTORY + warm.generate([HISTORY], NARROW)[0].token_ids + QUESTION
    cold.generate([HISTORY], NARROW)
    warm_rows, cold_rows = count_rows(warm), count_rows(cold)
    assert warm.generate([second_turn], NARROW) == cold.generate([second_turn], NARROW)
    assert (warm_rows[0], cold_rows[0]) == (len(second_turn) - 52, len(second_turn))
    assert_all_pages_free(warm)


def test_a_prefill_waits_only_for_the_hashes_up_to_the_first_miss(tiny):
    llm = tiny_llm(tiny, page_size=4)
    llm.generate([HISTORY[:9]], NARROW)
    request = llm._make_request(HISTORY[:9] + OTHER, NARROW, is_chat=False)
    llm._engine.add(request)
    (chunk,) = llm._engine.scheduler.schedule(0).prefills
    assert (chunk.start, len(request.page_hashes)) == (8, 3)


def test_a_running_request_shares_its_prompt(tiny):
    llm = tiny_llm(tiny, page_size=4)
    stream = llm.stream(HISTORY, NARROW)
    first = next(stream)
    rows = count_rows(llm)
    (output,) = llm.generate([HISTORY], NARROW)
    assert rows[0] == 2  # one row for each request
    assert output.token_ids == first.token_ids + [t for piece in stream for t in piece.token_ids]
    assert_all_pages_free(llm)


@pytest.mark.parametrize("method", ["eagle3", "mtp", "draft_target"])
@pytest.mark.parametrize("shared", [39, 40, 41])
def test_drafts_after_a_hit_equal_a_cold_runs(tiny, tmp_path, method, shared):
    """With 40 tokens shared, the last page's tokens are equal and the one after it is not."""
    head = tiny if method == "draft_target" else save_untrained_head(method, tiny, tmp_path)
    options = {"speculative": {"method": method, "model": head}, "page_size": 4}
    prompts = [HISTORY[:shared] + QUESTION]
    _, expected = record_rounds(tiny_llm(tiny, **options), prompts, NARROW)
    warm = tiny_llm(tiny, **options)
    warm.generate([HISTORY], NARROW)
    rows = count_rows(warm)
    _, rounds = record_rounds(warm, prompts, NARROW)
    assert rows[0] == len(prompts[0]) - (shared - 1) // 4 * 4
    assert rounds.keys() == expected.keys()
    for history, drafting in rounds.items():
        for ours, cold in zip(drafting.logits, expected[history].logits, strict=True):
            assert ours == pytest.approx(cold)


def test_pages_that_a_resting_drafter_has_not_filled_stay_out(tiny):
    speculative = {"method": "draft_target", "model": tiny, "adaptive": True}
    llm = tiny_llm(tiny, speculative=speculative, page_size=2)
    choose_lengths(llm._engine, lambda: 0)
    second_turn = HISTORY + llm.generate([HISTORY], NARROW)[0].token_ids + QUESTION
    choose_lengths(llm._engine, lambda: 4)
    (output,) = llm.generate([second_turn], replace(NARROW, temperature=0, logit_bias=None))
    assert output.stats.accepted == output.stats.drafted > 0


def test_the_least_recently_used_text_gives_way_from_its_end(tiny):
    llm, one_token = tiny_llm(tiny, page_size=4, num_pages=14), replace(NARROW, max_tokens=1)
    expected = ids(llm.generate([HISTORY], one_token))
    llm.generate([OTHER], one_token)
    rows = count_rows(llm)
    assert ids(llm.generate([HISTORY], one_token)) == expected
    assert rows == [len(HISTORY) - 6 * 4]
    assert_all_pages_free(llm)


def test_a_drafter_that_reads_every_row_turns_it_off(tiny, caplog):
    class Reader(Drafter):
        def draft(self, batch):
            return Drafts(batch.slots[:, None])

        def run(self, outcome):
            pass

    llm = tiny_llm(tiny, Reader, enable_prefix_caching=True)
    llm.generate([HISTORY], NARROW)
    rows = count_rows(llm)
    llm.generate([HISTORY], NARROW)
    assert rows[0] == len(HISTORY)
    assert "prefix caching is off" in caplog.text
