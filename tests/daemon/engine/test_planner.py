import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from msgspec.structs import replace

from tokend.daemon.engine.request import Priority
from tokend.daemon.engine.scheduling.planner import PATIENCE, Demand, share_tokens

INTERACTIVE, NORMAL, BACKGROUND = Priority


def shares(*demands, budget=256, rows=1000):
    granted = {grant.index: grant.tokens for grant in share_tokens(demands, budget, rows)}
    return [granted.get(index, 0) for index in range(len(demands))]


def decoding(priority=NORMAL, waited=0):
    return Demand(priority, 1, decoding=True, waited=waited)


def test_a_prefill_alone_gets_the_whole_budget_at_any_priority():
    assert [shares(Demand(priority, 1000)) for priority in Priority] == [[256]] * 3


def test_decodes_come_first_and_prefill_takes_the_rest():
    assert shares(Demand(NORMAL, 256), decoding(), decoding()) == [254, 1, 1]
    assert shares(Demand(BACKGROUND, 1000), decoding(BACKGROUND), decoding(BACKGROUND)) == [254, 1, 1]


def test_a_long_prefill_saves_up_four_tokens_for_each_one_decoded_beside_it():
    assert [shares(Demand(NORMAL, 1000, waited=ticks), decoding())[0] for ticks in range(8)] == [0] * 7 + [32]
    assert [shares(Demand(NORMAL, 1000), *[decoding()] * count)[0] for count in (8, 16, 64)] == [32, 64, 192]
    assert shares(Demand(NORMAL, 1000, waited=7), decoding(), budget=1024)[0] == 1000
    assert shares(Demand(NORMAL, 5000, waited=7), decoding(), budget=1024)[0] == 128


def test_a_prefill_stays_long_until_it_is_nearly_done():
    assert [shares(Demand(NORMAL, left, computed=900), decoding())[0] for left in (200, 65, 64)] == [0, 0, 64]


def test_long_prefills_take_turns():
    assert shares(Demand(NORMAL, 1000), Demand(NORMAL, 1000, waited=1)) == [0, 256]


def test_one_that_is_nearly_done_finishes_in_a_short_tick():
    assert shares(Demand(NORMAL, 1000, waited=3), Demand(NORMAL, 10)) == [32, 10]


def test_background_work_saves_up_two_tokens_for_each_more_urgent_one_and_shares_sixteen():
    def beside(count, waited):
        background = [decoding(BACKGROUND, waited), *[Demand(BACKGROUND, 99, waited=waited)] * 2]
        return shares(*background, *[decoding(INTERACTIVE)] * count)[:3]

    assert [beside(1, waited) for waited in range(8)] == [[0, 0, 0]] * 7 + [[1, 15, 0]]
    assert beside(8, 0) == [1, 15, 0]


@pytest.mark.parametrize(("urgent", "rows"), [(decoding(), 16 * 9), (Demand(NORMAL, 5000), 16 * 7)])
def test_a_batch_of_background_work_gets_one_ration_between_them_and_takes_it_in_turn(urgent, rows):
    computed, waited = [0] * 64, [0] * 64
    for _ in range(8 * 9 - (not urgent.decoding)):
        batch = [Demand(BACKGROUND, 99, waited=w, computed=c) for w, c in zip(waited, computed, strict=True)]
        for index, tokens in enumerate(shares(*batch, urgent)[:-1]):
            computed[index] += tokens
            waited[index] = 0 if tokens else waited[index] + 1
    assert sum(computed) == rows and max(computed) == 16


def test_newcomers_do_not_put_off_the_turn_of_background_work():
    assert shares(Demand(BACKGROUND, 99, waited=7), Demand(BACKGROUND, 99), decoding())[0] == 16


def test_background_work_yields_to_a_first_token_but_not_for_good():
    assert shares(Demand(BACKGROUND, 999, waited=PATIENCE - 1), Demand(INTERACTIVE, 999)) == [0, 256]
    assert shares(Demand(BACKGROUND, 999, waited=PATIENCE), Demand(INTERACTIVE, 999)) == [16, 240]


def test_drafts_share_what_is_left():
    assert shares(*[decoding()] * 64) == [4] * 64


def test_scoring_is_bounded_by_rows_of_logits():
    assert shares(Demand(NORMAL, 30, scored=True), Demand(NORMAL, 30, scored=True), rows=40) == [30, 10]


DEMANDS = st.lists(
    st.builds(decoding, st.sampled_from(Priority))
    | st.builds(Demand, st.sampled_from(Priority), st.integers(1, 3000), most=st.sampled_from([None, 256])),
    min_size=1,
    max_size=30,
)


@settings(derandomize=True, deadline=None, database=None, max_examples=60)
@given(DEMANDS, st.sampled_from([8, 64, 256, 2048]))
def test_every_plan_keeps_its_limits_and_no_one_starves(demands, budget):
    waited, computed = [0] * len(demands), [0] * len(demands)
    longest = (PATIENCE + 1) * len(demands)  # background demands take turns at one ration
    for _ in range(2 * longest):
        now = [replace(d, waited=w, computed=c) for d, w, c in zip(demands, waited, computed, strict=True)]
        granted = list(zip(demands, shares(*now, budget=budget), strict=True))
        assert 0 < sum(tokens for _, tokens in granted) <= budget
        assert all(d.decoding or tokens <= min(d.remaining, d.most or budget) for d, tokens in granted)
        if any(demand.priority is INTERACTIVE for demand in demands):
            assert sum(tokens for demand, tokens in granted if demand.priority is BACKGROUND) <= 16
        waited = [0 if tokens else w + 1 for w, (_, tokens) in zip(waited, granted, strict=True)]
        computed = [c or tokens for c, (_, tokens) in zip(computed, granted, strict=True)]
        assert max(waited) <= longest
