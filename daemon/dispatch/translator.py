"""What each op asks of the engine, and what it adds to its `done`."""

import binascii
import os
from collections.abc import Sequence
from pathlib import Path

from tokend.daemon.decoding.options import ConstraintSpec, DecodeOptions
from tokend.daemon.dispatch.conversations import Conversations
from tokend.daemon.dispatch.job import Describe, Job
from tokend.daemon.dispatch.prompts import build_prompt
from tokend.daemon.engine import requests
from tokend.daemon.engine.requests import Context, Outcome, Prompt
from tokend.daemon.protocol import commands, limits, rules
from tokend.daemon.protocol.events import Alternative, Done, Scored
from tokend.kernels.errors import BadRequest, TooLarge
from tokend.kernels.sampling import Sampling
from tokend.models.gguf_file import GGUFFile
from tokend.models.text.infill import encode_infill
from tokend.models.text.tokenizer import Tokenizer

DEFAULT_SESSION = "default"
DEFAULT_TOP = 10


class Translator:
    def __init__(self, file: GGUFFile, tokenizer: Tokenizer, context: int) -> None:
        self._tokenizer = tokenizer
        self._context = context
        self._conversations = Conversations(file, tokenizer)
        self.can_infill = not encode_infill(tokenizer, "", "").prefix_only

    def translate(self, command: commands.BaseCommand) -> Job:
        """Checks the command against the model. A text is tokenized only when its turn comes, which may be never."""
        session = command.session or DEFAULT_SESSION
        match command:
            case commands.Prefill():
                return Job(command, self._prefill(command), session, self._describe_input(command))
            case commands.Decode():
                decode = self._decode(command)
                return Job(command, decode, session, self._describe_decode(decode.options))
            case commands.Generate():
                return self._generate(command, session if command.session or command.append else None)
            case commands.Snapshot():
                return Job(command, requests.Snapshot(_place(command), command.ttl_s), session)
            case commands.Restore():
                return Job(command, requests.Restore(_place(command)), session)
            case commands.Rewind():
                return Job(command, requests.Rewind(command.position), session)
            case commands.Logits():
                return self._logits(command, session)
            case commands.Score():
                return self._score(command, session)
            case commands.Tokenize():
                return self._tokenize(command, session)
            case commands.Detokenize():
                return self._detokenize(command, session)
            case commands.Drop(name=str(name)):
                return Job(command, requests.DropSnapshot(name), None, concerns_session=False)
            case commands.Drop():
                return Job(command, requests.DropSession(), session)
        raise TypeError(f"the engine does not run {type(command).__name__}")

    def alternatives(self, top: Sequence[tuple[int, float]]) -> list[Alternative]:
        piece = self._tokenizer.piece
        return [Alternative(token, piece(token).decode(errors="replace"), logprob) for token, logprob in top]

    def _prefill(self, command: commands.Prefill | commands.Generate) -> requests.Prefill:
        self._check_ids(command.tokens or (), "tokens")
        return requests.Prefill(lambda held: self._prompt(command, held, self._context), command.progress)

    def _prompt(self, command: commands.WithInput, held: Context, limit: int | None) -> Prompt:
        return build_prompt(command, held, self._tokenizer, self._conversations, limit)

    def _describe_input(self, command: commands.WithInput) -> Describe:
        def describe(_: Outcome, done: Done) -> None:
            if command.infill is not None and not self.can_infill:
                done.infill = "prefix_only"

        return describe

    def _decode(self, command: commands.SamplingCommand) -> requests.Decode:
        vocab = self._tokenizer.size
        bias = {int(token): value for token, value in (command.logit_bias or {}).items()}
        self._check_ids(list(bias), "logit_bias")
        sampling = Sampling(
            temperature=command.temperature,
            top_k=min(command.top_k, vocab),
            top_p=command.top_p,
            min_p=command.min_p,
            seed=int.from_bytes(os.urandom(7)) % 2**53 if command.seed is None else command.seed,
            bias=bias,
            repeat_penalty=command.repeat_penalty,
            presence_penalty=command.presence_penalty,
            frequency_penalty=command.frequency_penalty,
        )
        constraints = {name: value for name in rules.CONSTRAINTS if (value := getattr(command, name)) is not None}
        options = DecodeOptions(
            sampling=sampling,
            max_tokens=command.max_tokens,
            penalty_window=min(command.penalty_window, self._context),
            stop=[command.stop] if isinstance(command.stop, str) else command.stop or (),
            max_lines=command.max_lines,
            min_indent=command.min_indent,
            ignore_eos=command.ignore_eos,
            logprobs=None if command.logprobs is None else min(command.logprobs, vocab),
            heal=command.heal,
            speculate=command.speculate,
            prediction=self._following(command.prediction, "prediction", None) if command.prediction else (),
            constraint=ConstraintSpec(**constraints, start=command.constraint_from) if constraints else None,
        )
        return requests.Decode(options, self._conversations.record)

    def _describe_decode(self, options: DecodeOptions) -> Describe:
        def describe(outcome: Outcome, done: Done) -> None:
            decoded = outcome.decoded
            assert decoded is not None
            done.text = decoded.text
            done.tokens = decoded.tokens
            done.finish = decoded.finish
            done.seed = options.sampling.seed
            done.drafted = decoded.drafted
            done.accepted = decoded.accepted
            done.healed = decoded.healed if options.heal else None
            if decoded.tokens or outcome.cut_short is None:  # else the context may be that of an earlier reply
                self._conversations.describe_reply(outcome.context, done)

        return describe

    def _generate(self, command: commands.Generate, session: str | None) -> Job:
        action = requests.Generate(self._prefill(command), self._decode(command))

        def describe(outcome: Outcome, done: Done) -> None:
            self._describe_input(command)(outcome, done)
            self._describe_decode(action.decode.options)(outcome, done)

        return Job(command, action, session, describe)

    def _logits(self, command: commands.Logits, session: str) -> Job:
        top = DEFAULT_TOP if command.top is None and not command.full else command.top

        def describe(outcome: Outcome, done: Done) -> None:
            if top is not None and outcome.cut_short is None:
                done.top = self.alternatives(outcome.top or ())
            if outcome.logits is not None:
                done.logits = binascii.b2a_base64(outcome.logits.astype("<f4").tobytes(), newline=False).decode()

        return Job(command, requests.ReadLogits(min(top or 0, self._tokenizer.size), command.full), session, describe)

    def _score(self, command: commands.Score, session: str) -> Job:
        continuations, total = [], 0
        for index, given in enumerate(command.continuations):
            tokens = self._following(given, f"continuations[{index}]", self._context)
            if not tokens:
                raise BadRequest(f"`continuations[{index}]` is empty, so it has no score; leave it out")
            if (total := total + len(tokens)) > limits.LINE_VALUES:
                raise TooLarge(f"`continuations` come to more than {limits.LINE_VALUES:,} tokens; send fewer at once")
            continuations.append(tokens)

        def describe(outcome: Outcome, done: Done) -> None:
            if outcome.scores is not None:
                pairs = zip(continuations, outcome.scores, strict=True)
                done.scores = [Scored(sum(logprobs), tokens, list(logprobs)) for tokens, logprobs in pairs]

        return Job(command, requests.Score(continuations), session, describe)

    def _tokenize(self, command: commands.Tokenize, session: str) -> Job:
        self._check_ids(command.tokens or (), "tokens")

        def describe(outcome: Outcome, done: Done) -> None:
            if outcome.cut_short is None:
                done.tokens = list(self._prompt(command, outcome.context, None).context.tokens)
                self._describe_input(command)(outcome, done)

        return _in_turn(command, session, describe)

    def _detokenize(self, command: commands.Detokenize, session: str) -> Job:
        self._check_ids(command.tokens, "tokens")

        def describe(outcome: Outcome, done: Done) -> None:
            if outcome.cut_short is None:
                done.text = self._tokenizer.decode(command.tokens)

        return _in_turn(command, session, describe)

    def _following(self, given: str | list[int], field: str, limit: int | None) -> list[int]:
        """The tokens of something that would follow a context."""
        if isinstance(given, str):
            return self._tokenizer.encode(given, continuation=True, limit=limit)
        self._check_ids(given, field)
        return given

    def _check_ids(self, tokens: Sequence[int], field: str) -> None:
        if tokens and (highest := max(tokens)) >= self._tokenizer.size:
            raise BadRequest(
                f"`{field}` holds the id {highest}, but this model's ids run from 0 to {self._tokenizer.size - 1}"
            )


def _in_turn(command: commands.BaseCommand, session: str, describe: Describe) -> Job:
    """For an op that needs no model, but keeps its place among the session's commands."""
    return Job(command, requests.Inspect(), session, describe, concerns_session=False, deferrable=True)


def _place(command: commands.Snapshot | commands.Restore) -> str | Path:
    return Path(os.path.expanduser(command.path or "")) if command.name is None else command.name
