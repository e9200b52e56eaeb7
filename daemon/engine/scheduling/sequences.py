"""A sequence is one context that the scheduler moves forward. Each kind says what its lane runs and yields."""

import itertools
import math
import time
from collections import abc

from tokend.daemon.decoding.decoder import Advance, Decoder
from tokend.daemon.engine.disk import DiskWriter
from tokend.daemon.engine.images import NO_IMAGES, PlacedTile, PromptImages
from tokend.daemon.engine.memory import checkpoints
from tokend.daemon.engine.memory.block_table import BlockTable
from tokend.daemon.engine.memory.cache import Cache
from tokend.daemon.engine.memory.pools import Pools, Units, pages_for
from tokend.daemon.engine.memory.tree import Match, Page, Tokens
from tokend.daemon.engine.request import Priority, Request
from tokend.daemon.engine.scheduling.planner import Demand
from tokend.daemon.protocol.events import Progress
from tokend.kernels.backend import Lane
from tokend.kernels.errors import TokendError
from tokend.kernels.sampling import Draw, Logits, Pick, Sampling
from tokend.kernels.state import PAGE_TOKENS, PageTables
from tokend.kernels.weights import Floats

PROGRESS_TOKENS = 256
DECODE_HEADROOM = 256  # tokens of a decode that admission plans for
QUESTION_TOKENS = 64  # how far before its end the next prompt is likely to part from a long one

_numbers = itertools.count()


class Sequence:
    """Brings the state to the end of `tokens`, with the hidden row there."""

    block_table: BlockTable  # while admitted

    def __init__(self, request: Request, tokens: Tokens, images: PromptImages, num_seen_tokens: int) -> None:
        self.request = request
        self.tokens, self.images = tokens, images
        self.embeddings: dict[PlacedTile, Floats] = {}  # of one image at a time, which its op supplies
        self.num_seen_tokens = num_seen_tokens  # leading ones that have run before, so that another run is a replay
        self.num_cached_tokens: int | None = None  # that the cache gave when it was first admitted
        self.max_position = 0  # so far; preemption may set the position back
        self.forks: set[int] = set()  # positions from which others are expected to go on
        self.progress_total: int | None = None  # if set, `progress` events count up to this
        self.on_admission: abc.Callable[[Sequence], None] | None = None  # once, when `num_cached_tokens` is known
        self.disk: DiskWriter | None = None  # if set, it is offered the prompt once that is computed
        self._recurrent = False
        self._number = next(_numbers)
        # The rest is the scheduler's.
        self.admitted = False  # it holds pages
        self.ended = False  # its op has to look at it before it runs again
        self.in_flight = False  # it has a lane in an unfinished tick
        self.suspect = False  # it was in a batch that failed, and must run alone
        self.considered = False  # it has been looked up in the cache while it waits
        self.waited = 0  # ticks since it last ran
        self.leader: tuple[Sequence, int] | None = None  # who is computing its prefix, and as far as where
        self.num_preemptions = 0
        self.retry_at: float | None = None  # until when it makes way for more urgent work
        self.yielded_seconds = 0.0  # for which it has done so

    @property
    def seniority(self) -> tuple[int, int, int]:
        """Lower goes first, and keeps its memory when there is too little."""
        return self.request.priority, self.request.order, self._number

    @property
    def remaining(self) -> int:
        return len(self.tokens) - self.block_table.position

    @property
    def finished(self) -> bool:
        return self.remaining == 0

    @property
    def decoding(self) -> bool:
        return False

    @property
    def absorbs_quickly(self) -> bool:
        """Whether committing its lane only takes tokens. Scoring rows, or waiting for a grammar, can take 20 ms."""
        return False

    @property
    def reusable(self) -> int:
        """How far the cache may take it."""
        return len(self.tokens)

    @property
    def expected_length(self) -> int:
        return len(self.tokens)

    @property
    def needs_op(self) -> bool:
        """It has finished, or stands in an image whose rows it lacks."""
        return self.finished or bool(self.missing_tiles())

    @property
    def span(self) -> PlacedTile | None:
        """The two-way tile that it stands in. A lane may begin there, but cannot end before the tile does."""
        tile = self.images.tile_at(self.block_table.position)
        return tile if tile and tile.image.two_way else None

    def missing_tiles(self) -> list[PlacedTile]:
        """The rest of the image that it stands in, unless it has those rows."""
        tile = self.images.tile_at(self.block_table.position)
        if tile is None or tile in self.embeddings:
            return []
        return list(self.images.from_position(tile.start)[: len(tile.image.tiles) - tile.index])

    def report_encoding(self, first: PlacedTile, count: int) -> None:
        """It has the rows of `count` tiles, from `first` on."""
        if total := self.progress_total:
            done = max(0, total - len(self.tokens) + self.max_position)
            tiles_done, tiles = self.images.tiles.index(first) + count, len(self.images.tiles)
            self.request.sink.send(Progress(id=None, done=done, total=total, tiles_done=tiles_done, tiles=tiles))

    def footprint(self, pools: Pools, length: int) -> Units:
        return pools.footprint(max(length, self.images.reach), self.images.longest_span)

    def is_met_by(self, match: Match) -> bool:
        return match.position == len(self.tokens)

    def shared_pages(self, match: Match) -> abc.Sequence[Page]:
        """The whole pages of a match that it would not have to allocate."""
        return match.pages[: match.position // PAGE_TOKENS]

    def can_follow(self, leader: "Sequence") -> bool:
        return (
            not leader.decoding
            and leader.request.priority <= self.request.priority
            and not leader.request.sink.congested()
        )

    def attach(self, cache: Cache, match: Match) -> None:
        self._pin(cache, match)
        self._recurrent = cache.tree.recurrent
        if self.num_cached_tokens is None:
            self.num_cached_tokens = match.position
        if self.on_admission is not None:
            self.on_admission(self)
            self.on_admission = None
        if self._recurrent:
            if self.request.priority is Priority.INTERACTIVE:
                for fork in self.forks:  # or a run of keystrokes would push out the one that deleting goes back to
                    if fork < match.position and (checkpoint := cache.tree.find(self.tokens[:fork]).checkpoint):
                        cache.keep_edit_point(checkpoint)
            self.forks.add(match.known)
            if self.remaining > 2 * QUESTION_TOKENS:
                self.forks.add(len(self.tokens) - QUESTION_TOKENS)
        self._moved(match.position)

    def demand(self) -> Demand:
        most = None if self.progress_total is None else PROGRESS_TOKENS
        if (free_rows := self._rows_before_wait()) is not None:
            most = min(most or free_rows, free_rows)
        computed = max(0, self.block_table.position - (self.num_cached_tokens or 0))
        return Demand(self.request.priority, self.remaining, self.decoding, self.waited, most, computed=computed)

    def stops(self, count: int, *, frugal: bool) -> abc.Sequence[int]:
        """The positions that get a checkpoint if `count` tokens run."""
        start, end = self.block_table.position, self.block_table.position + count
        return [end] if frugal else sorted({*self._landmarks(start, end), end})

    def lane(
        self, count: int, draft: abc.Sequence[int], *, frugal: bool
    ) -> tuple[abc.Sequence[int], abc.Sequence[int]]:
        """The tokens to run, at most `count`, and their stops. Only a decode has a `draft`."""
        start = self.block_table.position
        return self.tokens[start : start + count], self.stops(count, frugal=frugal)

    def logit_rows(self, count: int) -> int:
        """How many of a lane's last tokens need logits."""
        return 0

    def hidden_rows(self, count: int) -> int:
        """How many of a lane's last tokens need their hidden rows, besides those at its stops."""
        return self.logit_rows(count)

    def draws(self, row: int, lane: Lane) -> abc.Sequence[Draw]:
        return ()

    def absorb(self, lane: Lane, hidden: Floats, logits: Logits, row: int, picks: abc.Sequence[Pick]) -> None:
        """Commits a lane that has run. Its logits begin at `row`."""
        start, end = lane.start, lane.start + len(lane.tokens)
        rows = dict(zip(lane.outputs, hidden, strict=True))
        stops = [rows[checkpoint.position - start - 1] for checkpoint in self.block_table.fresh]
        self.block_table.commit(end, stops, {*self._landmarks(start, end), len(self.tokens)})
        self._moved(start)

    def _pin(self, cache: Cache, match: Match) -> None:
        self.block_table = BlockTable(
            cache, self.tokens, match, interactive=self.request.priority is Priority.INTERACTIVE
        )
        self.request.session.unlock()  # so that what it no longer shares is evicted before other sessions are

    def _rows_before_wait(self) -> int | None:
        """Up to the next tile whose rows it lacks, or that needs a tick of its own."""
        position = self.block_table.position
        waits = (t for t in self.images.from_position(position) if t.image.two_way or t not in self.embeddings)
        return next((tile.start - position for tile in waits if tile.start > position), None)

    def _landmarks(self, start: int, end: int) -> list[int]:
        """The positions after `start`, up to `end`, whose checkpoints are worth keeping."""
        step = checkpoints.INTERVAL
        regular = range(start - start % step + step, end + 1, step) if self._recurrent else ()
        scheduled = [position for position in regular if checkpoints.on_schedule(position, len(self.tokens))]
        return scheduled + [position for position in self.forks if start < position <= end]

    def _moved(self, start: int) -> None:
        position = self.block_table.position
        self.request.num_replayed_tokens += max(0, min(position, self.num_seen_tokens) - start)
        self.num_seen_tokens = max(self.num_seen_tokens, position)
        if self.progress_total and position > self.max_position and self.remaining < self.progress_total:
            self.request.sink.send(
                Progress(id=None, done=self.progress_total - self.remaining, total=self.progress_total)
            )
        self.max_position = max(self.max_position, position)
        if self.embeddings:
            self.embeddings = {tile: rows for tile, rows in self.embeddings.items() if tile.stop > position}
        if self.disk and self.images.tiles:
            # The next question parts from this one after an image, and a prompt is saved with only its recent state.
            for end in self.forks.intersection(self.images.ends()):
                if start < end <= min(position, len(self.tokens) - checkpoints.RECENT + checkpoints.INTERVAL):
                    self.disk.offer(self.tokens[:end], self.images)
        if position == len(self.tokens):
            if self.disk and position > start:
                self.disk.offer(self.tokens[:], self.images)
            self.progress_total = self.disk = None


class DecodeSequence(Sequence):
    """Runs its prompt, then decodes. The newest token has not run: it leads the next lane, before the drafts."""

    def __init__(
        self, request: Request, tokens: Tokens, images: PromptImages, num_seen_tokens: int, decoder: Decoder
    ) -> None:
        super().__init__(request, tokens, images, num_seen_tokens)
        self.decoder = decoder

    @property
    def finished(self) -> bool:
        return self.decoder.finish is not None or self.decoder.blocked

    @property
    def decoding(self) -> bool:
        return self.request.decoding_since is not None and self.remaining == 1

    @property
    def absorbs_quickly(self) -> bool:
        return self.decoding and not self.decoder.is_steered

    @property
    def expected_length(self) -> int:
        return max(len(self.tokens), min(self.decoder.max_length, len(self.tokens) + DECODE_HEADROOM))

    def is_met_by(self, match: Match) -> bool:
        return False

    def attach(self, cache: Cache, match: Match) -> None:
        super().attach(cache, match)
        for proposer in self.decoder.proposers.values():
            proposer.attach(self.block_table.tables)
            if match.checkpoint and self.remaining < proposer.look_back:
                proposer.read_prompt(match.position - 1, match.checkpoint.hidden[None])

    def stops(self, count: int, *, frugal: bool) -> abc.Sequence[int]:
        if not self.decoding:
            return super().stops(count, frugal=frugal)
        return range(len(self.tokens), len(self.tokens) + count)

    def lane(
        self, count: int, draft: abc.Sequence[int], *, frugal: bool
    ) -> tuple[abc.Sequence[int], abc.Sequence[int]]:
        if not self.decoding:
            return super().lane(count, draft, frugal=frugal)
        tokens = [self.tokens[-1], *draft[: count - 1]]
        return tokens, self.stops(len(tokens), frugal=frugal)

    def logit_rows(self, count: int) -> int:
        return count if self.decoding else 0

    def hidden_rows(self, count: int) -> int:
        look_back = max((proposer.look_back for proposer in self.decoder.proposers.values()), default=0)
        return count if self.decoding else min(count, max(0, look_back - (self.remaining - count)))

    def draws(self, row: int, lane: Lane) -> abc.Sequence[Draw]:
        return self.decoder.draws(row, lane.tokens[1:]) if lane.logits else ()

    def absorb(self, lane: Lane, hidden: Floats, logits: Logits, row: int, picks: abc.Sequence[Pick]) -> None:
        if not picks:  # a prompt's lane, or one whose mask is late: the draw is then made from the hidden row
            if count := self.hidden_rows(len(lane.tokens)):
                for proposer in self.decoder.proposers.values():
                    proposer.read_prompt(lane.start + len(lane.tokens) - count, hidden[-count:])
            super().absorb(lane, hidden, logits, row, picks)
            return
        num_accepted = self.accept(picks, hidden)
        end = lane.start + num_accepted
        landmarks = self._landmarks(lane.start, end)
        self.block_table.commit(end, list(hidden[:num_accepted]), landmarks)
        if landmarks:
            self.block_table.thin()
        self._moved(lane.start)

    def accept(self, picks: abc.Sequence[Pick], hidden: Floats) -> int:
        """Returns how many of the lane's rows are kept: its first, and one for each draft that was right."""
        if self.request.decoding_since is None:
            self.request.decoding_since = time.monotonic()
        advance = self.decoder.accept(picks, hidden)
        self.take(advance)
        return min(len(advance.tokens), len(picks))

    def take(self, advance: Advance) -> None:
        self.tokens.extend(advance.tokens)
        if advance.events:
            self.request.sink.send_tokens(advance.events)


class ScoreSequence(Sequence):
    """Runs a continuation after `context`, for the log-probability of each token but its first."""

    def __init__(
        self, request: Request, context: Tokens, images: PromptImages, continuation: abc.Sequence[int]
    ) -> None:
        super().__init__(request, context[:], images, len(context))
        self.tokens.extend(continuation[:-1])
        self.scores: list[float] = []
        self.greedy = True  # whether each token so far was the likeliest
        self._start, self._targets = len(context), continuation[1:]

    @property
    def reusable(self) -> int:
        return self._start + len(self.scores)

    def demand(self) -> Demand:
        most = self._rows_before_wait()
        return Demand(self.request.priority, self.remaining, waited=self.waited, most=most, scored=True)

    def logit_rows(self, count: int) -> int:
        return max(0, self.block_table.position + count - self.reusable)

    def absorb(self, lane: Lane, hidden: Floats, logits: Logits, row: int, picks: abc.Sequence[Pick]) -> None:
        if lane.logits:
            targets = self._targets[len(self.scores) : len(self.scores) + lane.logits]
            rows = range(row, row + lane.logits)
            self.scores += checked_scores(logits, rows, targets)
            self.greedy = self.greedy and likeliest_tokens(logits, rows) == list(targets)
        super().absorb(lane, hidden, logits, row, picks)


class PromptScoreSequence(ScoreSequence):
    """Scores every token of a prompt but its first, and keeps the likeliest tokens at each of those positions.

    What it gives for an image's rows means nothing.
    """

    def __init__(self, request: Request, prompt: Tokens, images: PromptImages, num_alternatives: int) -> None:
        super().__init__(request, prompt[:0], images.cut(prompt[:-1]), prompt)
        self.picks: list[Pick] = []
        self._num_alternatives, self._targets = num_alternatives, images.plain(prompt)[1:]

    def logit_rows(self, count: int) -> int:
        """A span cannot be cut to the rows whose logits a tick has room for, and only its last is of use."""
        return min(super().logit_rows(count), 1 if self.span else count)

    def absorb(self, lane: Lane, hidden: Floats, logits: Logits, row: int, picks: abc.Sequence[Pick]) -> None:
        num_skipped = lane.start + len(lane.tokens) - lane.logits - self.reusable
        self.scores += [math.nan] * num_skipped
        self.picks += [Pick(None)] * num_skipped
        draws = [Draw(row + at, 0, Sampling(), alternatives=self._num_alternatives) for at in range(lane.logits)]
        best = logits.sample(draws) if draws else []
        super().absorb(lane, hidden, logits, row, picks)
        self.picks += best


class LoadSequence(Sequence):
    """Gets pages for the state of the first `length` tokens, which its request will read from a file.

    If the cache turns out to have that state, there is nothing to fill.
    """

    def __init__(self, request: Request, tokens: Tokens, length: int, window_start: int, *, partial: bool) -> None:
        super().__init__(request, tokens, NO_IMAGES, 0)
        self._length, self._window_start = length, window_start
        self._partial = partial  # the file can leave out leading pages that the cache has

    @property
    def finished(self) -> bool:
        return True

    @property
    def reusable(self) -> int:
        return self._length

    def is_met_by(self, match: Match) -> bool:
        return match.position == self._length

    def shared_pages(self, match: Match) -> abc.Sequence[Page]:
        return super().shared_pages(match) if self._partial else ()

    def can_follow(self, leader: Sequence) -> bool:
        return isinstance(leader, LoadSequence)

    def attach(self, cache: Cache, match: Match) -> None:
        if self.is_met_by(match):
            self._pin(cache, match)
            return
        path, known = cache.tree.walk(self.tokens[: self._length].tobytes()) if self._partial else ([], 0)
        pages = path[: known // PAGE_TOKENS]
        self._pin(cache, Match(len(pages) * PAGE_TOKENS, pages, [], None, known))
        missing = pages_for(self._length) - len(pages)
        windows = pages_for(self._length) - self._window_start // PAGE_TOKENS if cache.tree.window else 0
        cache.make_room((missing, windows, 1))
        self.block_table.prepare_load(self._length, self._window_start)

    def target(self) -> tuple[PageTables, int] | None:
        """The pages and the slot to fill, if any."""
        return (self.block_table.tables(), self.block_table.fresh[0].unit) if self.block_table.fresh else None

    def filled(self, hidden: Floats | None) -> None:
        self.block_table.commit(self._length, [] if hidden is None else [hidden])


def checked_scores(logits: Logits, rows: abc.Sequence[int], tokens: abc.Sequence[int]) -> list[float]:
    scores = logits.score(rows, tokens)
    if any(map(math.isnan, scores)):
        raise not_finite()
    return scores


def likeliest_tokens(logits: Logits, rows: abc.Sequence[int]) -> list[int | None]:
    """What a greedy decode would choose in each row."""
    return [pick.token for pick in logits.sample([Draw(row, 0, Sampling()) for row in rows])]


def not_finite() -> TokendError:
    return TokendError("the model gave logits that are not finite; its file may be damaged")
