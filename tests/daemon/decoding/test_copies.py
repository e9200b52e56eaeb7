"""What a copy is guessed to do next, where it has differed from its original."""

import random
from array import array
from itertools import islice

import pytest

from tokend.daemon.decoding.speculation.context import ContextProposer
from tokend.daemon.decoding.speculation.copies import CopyFinder
from tokend.daemon.decoding.speculation.substitutions import MAX_TOKENS

A, B, X, Y = [1, 2], [1, 3], [7, 8], [7, 9]  # the old names begin alike, and so do the new


def piece(number):
    """Tokens that are in no other piece."""
    return list(range(100 + 10 * number, 110 + 10 * number))


def text(names):
    return [*(token for number, name in enumerate(names) for token in (*piece(number), *name)), *piece(len(names))]


def finder_after(original, answer, copies=True):
    finder = CopyFinder(array("i", [0]), original, 1000, copies)
    for token in answer:
        finder.take(token)
    return finder


def guessed(finder, count=30):
    return [guess.token for guess in islice(finder.guesses(), count)]


@pytest.mark.parametrize(
    ("old", "new"),
    [
        pytest.param([A, A], [X, A], id="once is not enough"),
        pytest.param([A, A, A], [X, X, X], id="twice is"),
        pytest.param([A] * 6, [X, X, A, A, A, A], id="given up"),
        pytest.param([A] * 6, [X, X, X, X, A, X], id="one miss among many"),
        pytest.param([A] * 5, [X, X, [5], [5], [5]], id="another new name"),
        pytest.param([A] * 5, [X, X, Y, Y, Y], id="another end to the new name"),
        pytest.param([A] * 5, [X, X, [7], [7], [7]], id="a shorter new name"),
        pytest.param([A] * 5, [[7], [7], Y, Y, Y], id="a longer new name"),
        pytest.param([A, A, B], [X, X, B], id="only for all of the old tokens"),
        pytest.param([[1], [1], A, A, A], [[5], [5], X, X, X], id="the longer of two old names"),
        pytest.param([A, B, A, B, A, B, A], [X, Y, X, B, X, B, X], id="each name has its own rate"),
        pytest.param([A, B] * 3, [X, Y] * 3, id="two names by turns"),
        pytest.param([A, A, [4], [4]], [X, X, [5], [5]], id="a second name needs one change"),
        pytest.param([A, A, [4], [4], [6], [6]], [X, A, [5], [4], Y, [6]], id="scattered corrections"),
        pytest.param([A] * 3, [range(10, 11 + MAX_TOKENS)] * 2 + [A], id="too long"),
        pytest.param([[1, 2, 3]] * 3 + [[2], [2]], [[1, 4, 3]] * 3 + [[4], [4]], id="only what differs"),
    ],
)
def test_the_last_name_is_guessed_from_what_became_of_the_others(old, new):
    finder = finder_after(text(old), text(new[:-1]))
    assert guessed(finder) == [*new[-1], *piece(len(old))]


@pytest.mark.parametrize("copies", [True, False])
def test_a_new_name_that_ends_the_prediction_is_guessed_to_its_end(copies):
    name = [7, 8, 9]
    finder = finder_after(text([A, A]) + A, text([name, name]) + name[:1], copies)
    assert guessed(finder) == name[1:]


def test_a_change_that_was_made_once_makes_the_old_tokens_doubtful_until_it_is_passed_by():
    def chance(new):
        return next(finder_after(text([A] * 9), text(new)).guesses()).chance

    assert chance([X]) < 0.6 < 0.8 < chance([X] + [A] * 7) < chance([A] * 8)


@pytest.mark.parametrize("num_taken", [1, 2, 3])
def test_a_step_may_end_anywhere_in_the_new_tokens(num_taken):
    new = [7, 1, 9]  # the old name has one of them
    finder = finder_after(text([A] * 3), [*text([new] * 2), *new[:num_taken]])
    assert guessed(finder) == [*new[num_taken:], *piece(3)]


def test_a_copy_goes_on_in_step_after_a_wrong_token_among_the_new_ones():
    assert guessed(finder_after(text([A] * 3), [*text([X] * 2), *Y])) == piece(3)


def test_a_long_copy_goes_on_in_step_though_the_token_that_broke_it_is_found_elsewhere():
    finder = finder_after([*text([[1]]), *piece(2), *piece(3), 6, 4], [*piece(0), 6])
    assert guessed(finder, 10) == piece(1)


def test_a_new_name_that_is_itself_copied_from_the_question_is_learnt():
    name = [7, 8, 9, 6]
    finder = finder_after([*text([A] * 3), *piece(8), *piece(9), *name, 5], text([name] * 2))
    assert guessed(finder, 14) == [*name, *piece(3)]


def test_a_change_in_a_chance_match_does_not_lose_the_place_of_the_copy():
    original = [*text([A] * 3), 999, *piece(4), 50, *A, 51]
    finder = finder_after(original, [*text([X] * 3), 900, 50, *X, 901, piece(4)[0]])
    assert guessed(finder, 9) == piece(4)[1:] and next(finder.guesses()).chance > 0.3


def test_a_draft_that_has_left_the_copy_gets_no_more_of_it():
    proposer = ContextProposer(array("i", [0]), piece(0), 1000, copies=True)
    for draft, wanted in ([100, 101], 102), ([100, 5], None):
        proposer.follow()
        guess = proposer.guess(draft)
        assert (guess and guess.token) == wanted


@pytest.mark.parametrize("copies", [False, True])
def test_any_edits_give_guesses_in_the_vocabulary(copies):
    for seed in range(60):
        rng = random.Random(seed)
        original = rng.choices([*range(12), 99], k=rng.randrange(1, 120))  # 99 stands for an image's row
        changes = {token: rng.choices(range(14), k=rng.randrange(4)) for token in (0, 1, 99)}
        prediction = original if not copies or seed % 2 else ()
        finder = CopyFinder(array("i", original), prediction, 14, copies)
        for token in original * 2:
            for taken in changes[token] if token == 99 or (token < 2 and rng.random() < 0.8) else [token]:
                assert all(0 <= guess.token < 14 and 0 <= guess.chance <= 1 for guess in islice(finder.guesses(), 30))
                finder.take(taken)
