"""Guesses by votes: of the entries of a `ReplyTable` that are most like the present, and of the decode's last step.

The weights of all these votes were fitted to SmolLM2's answers. They only rank the candidates: the chance that a guess
is given is measured as the daemon runs, so it suits any model.
"""

import math
import time
from collections.abc import Sequence

import numpy as np

from tokend.daemon.decoding.logits_processor import LogitsProcessor
from tokend.daemon.decoding.speculation import last_step
from tokend.daemon.decoding.speculation.estimates import AcceptanceRate, StepCosts, follow
from tokend.daemon.decoding.speculation.noise import gumbel_noise
from tokend.daemon.decoding.speculation.reply_learning import VOTE_TEMPERATURE, Archive, Learner
from tokend.daemon.decoding.speculation.reply_table import RANKED, SKETCH_BITS, TAIL, Sketch, sketched_columns
from tokend.daemon.decoding.speculation.source import Ask, Guess, Proposer, Source, Verified
from tokend.daemon.protocol.commands import SamplingCommand
from tokend.kernels.sampling import Pick
from tokend.kernels.weights import Floats

# An entry votes once for each n-gram that matches, with a weight of exp(base + slope * likeness). Likeness is 1 for
# equal sketches, and 0 for unrelated ones.
_BASE, _SLOPE = -4.0, 10.0
_VOTERS = 16
_LEAST_WEIGHT = 0.02  # of the first voter's
_GREEDY_RANKED = 3  # of an entry's tokens that get votes, when no noise can favour the others
_HOTTEST = 10.0  # a temperature at which the noise alone decides, and its exponential is still finite
_RIVAL_WEIGHT = 0.5  # times the odds of another source's guess
_DOUBT = 1.0  # the weight of all the tokens that nobody votes for
_SAME = 0.92  # the likeness from which an entry is taken to be of this very text
_ALIKE = 0.7  # the likeness from which an entry knows better than the last step
_STRANGER_TRUST = 0.3  # in the last real sketch, after a token that no entry voted for

_CLASSES = 10  # of a guess's share of the votes
_SAME_PRIOR = 0.9
_STEADINESS = 3.0  # of the acceptance rates, which all decodes share
_HOPE = 0.8  # the chance that a guess is hoped to have, until a decode's guesses show otherwise
_HOPE_FALLS, _HOPE_RETURNS = 0.1, 0.04
_FIRST_PRICE = 0.01
_MOST_PRICE = 0.1  # or after one slow guess there might never be another, to be timed


class Recall(Proposer):
    def __init__(
        self, source: "MemorySource", processor: LogitsProcessor, command: SamplingCommand, costs: StepCosts
    ) -> None:
        self._source, self._learner, self._costs, self._context = source, source.learner, costs, processor.context
        self._temperature, self._seed = command.temperature, command.seed or 0
        # Not learnt even in memory, or it would reach the disk among the rejected drafts of other replies.
        self._teaches = command.disk_cache
        self._rates = source.rates[self._temperature > 0]
        self._before: Floats | None = None  # columns of the hidden row that gave the newest token
        self._last_picks: Sequence[Pick] = ()  # of that row, and of the rejected ones after it
        # The rows of a draft have not run. So for each candidate, the entry that voted most for it lends its own
        # sketch, which is trusted as far as that entry was alike.
        self._lenders: dict[int, tuple[int, float]] = {}
        self._guessed: list[tuple[int, AcceptanceRate]] = []  # in this draft
        self._hope = _HOPE

    @property
    def price(self) -> float:
        return self._source.price(self._costs)

    @property
    def expected_chance(self) -> float:
        """Nearer to the best of the last guesses than to their mean, since only the good ones are run."""
        return self._hope

    def follow(self) -> None:
        self._guessed.clear()
        self._hope += _HOPE_RETURNS * (_HOPE - self._hope)

    def guess(self, draft: Sequence[int], rival: Guess | None) -> Guess | None:
        if self._before is None or len(draft) != len(self._guessed):
            return None
        table = self._learner.table
        if draft and draft[-1] in self._lenders:
            lender, trust = self._lenders[draft[-1]]
            votes = self._vote(table.sketches[lender], draft, trust)
        else:
            votes = self._vote(table.sketch(self._before), draft, _STRANGER_TRUST if draft else 1.0)
        picks = self._last_picks[len(draft) :]
        if not (votes or picks):
            return None
        if rival is not None:
            votes[rival.token] = votes.get(rival.token, 0.0) + _RIVAL_WEIGHT * rival.chance / (1.01 - rival.chance)
        _, best_likeness = next(iter(self._lenders.values()), (0, 0.0))
        if best_likeness < _ALIKE:
            last_step.add_votes(votes, picks, (draft or self._context)[-1])
        if not votes:  # the rows that are left had logits that are not finite
            return None
        token = max(votes, key=votes.__getitem__)
        same = token in self._lenders and self._lenders[token][1] >= _SAME
        share = votes[token] / (sum(votes.values()) + _DOUBT)
        rate = self._rates[bool(draft)][_CLASSES if same else int(share * _CLASSES)]
        self._guessed.append((token, rate))
        self._hope = max(rate.chance + self.price, self._hope + _HOPE_FALLS * (rate.chance - self._hope))
        return Guess(token, rate.chance)

    def observe(self, rows: Verified) -> None:
        for (token, rate), pick in zip(self._guessed, rows.picks[: rows.num_kept], strict=False):
            rate.record(token == pick.token)
        self._guessed.clear()
        if rows.hidden is None:
            self._before = None
            return
        columns = sketched_columns(rows.hidden)
        if self._before is not None and self._teaches:
            # A rejected row is as true as any other: it says what would follow the token that was guessed.
            tokens = [*self._tail(rows.position + 1), *rows.draft]
            self._learner.note(self._before, columns, tokens, rows.picks, greedy=not self._temperature)
        self._before, self._last_picks = columns[rows.num_kept - 1], rows.picks[rows.num_kept - 1 :]

    def close(self) -> None:
        if self._before is not None:
            self._learner.learn()

    def _tail(self, end: int) -> Sequence[int]:
        return self._context[end - TAIL : end] if end >= TAIL else [*[-1] * (TAIL - end), *self._context[:end]]

    def _vote(self, before: Sketch, draft: Sequence[int], trust: float) -> dict[int, float]:
        table, length = self._learner.table, len(self._context)
        found = table.neighbours(before, [*self._tail(length), *draft[-TAIL:]][-TAIL:])
        self._lenders = lenders = {}
        if found is None:
            return {}
        indexes, distances = found
        order = distances.argsort()[:_VOTERS]
        voters = indexes[order]
        if self._temperature:
            # The noise of the coming draw is known already, so each voter can favour what it would draw.
            tokens = table.tokens[voters]
            noise = gumbel_noise(self._seed, length + len(draft), tokens)
            shares = table.shares[voters] * np.exp(noise * min(self._temperature / VOTE_TEMPERATURE, _HOTTEST))
            shares /= shares.sum(axis=1, keepdims=True)
        else:
            tokens, shares = table.tokens[voters, :_GREEDY_RANKED], table.shares[voters, :_GREEDY_RANKED]
        votes: dict[int, float] = {}
        least = 0.0
        ballots = voters.tolist(), distances[order].tolist(), tokens.tolist(), shares.tolist()
        for voter, distance, choices, parts in zip(*ballots, strict=True):
            likeness = trust * max(1 - 2 * distance / SKETCH_BITS, 0)
            if (weight := math.exp(_BASE + _SLOPE * likeness)) < least:
                break
            least = least or _LEAST_WEIGHT * weight
            for token, part in zip(choices, parts, strict=True):
                if token in votes:
                    votes[token] += weight * part
                else:
                    votes[token], lenders[token] = weight * part, (voter, likeness)
        return votes


class MemorySource(Source[Recall]):
    name = "memory"
    ranked = RANKED

    def __init__(self, vocab: int, archive: Archive | None = None) -> None:
        self.learner = Learner(vocab, archive)
        priors = [*((step + 0.5) / _CLASSES for step in range(_CLASSES)), _SAME_PRIOR]
        # By whether the decode samples, whether the guess follows a drafted token, and its share of the votes.
        self.rates = [[[AcceptanceRate(prior, _STEADINESS) for prior in priors] for _ in range(2)] for _ in range(2)]
        self._seconds: float | None = None  # of a guess

    def price(self, costs: StepCosts) -> float:
        ours, theirs = self._seconds, costs.unit_seconds
        return min(ours / theirs, _MOST_PRICE) if ours and theirs else _FIRST_PRICE

    def open(self, processor: LogitsProcessor, command: SamplingCommand, costs: StepCosts) -> Recall | None:
        """The first token needs no draft, and the last row of a draft gives one token more."""
        if command.max_tokens <= 2:
            return None
        self.learner.load()
        return Recall(self, processor, command, costs)

    def guess(self, asks: Sequence[Ask[Recall]]) -> list[Guess | None]:
        began = time.perf_counter()
        guesses = [ask.proposer.guess(ask.draft, ask.rival) for ask in asks]
        if any(guesses):
            self._seconds = follow(self._seconds, (time.perf_counter() - began) / len(asks))
        return guesses

    def close(self) -> None:
        self.learner.close()
