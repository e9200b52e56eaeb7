"""The fields that steer a decode in every dialect, and the `generate` commands that they become."""

from collections.abc import Mapping
from typing import Annotated, Any, ClassVar, Literal

import msgspec
from msgspec import Meta
from xxhash import xxh64_intdigest

from tokend.daemon.http.bodies import Body
from tokend.daemon.protocol.commands import Generate, JsonObject
from tokend.daemon.protocol.events import Ready

Limit = Annotated[int, Meta(ge=-1, le=2**53)]  # -1 is llama.cpp's and vLLM's way to say that there is none
Stage = Literal["penalties", "dry", "top_n_sigma", "top_k", "typ_p", "top_p", "min_p", "xtc", "temperature", "infill"]

_DRAWN_SEED = -1
_BANNED = -1e30  # the bias for llama.cpp's `false`


class SamplingBody(Body, kw_only=True):
    """OpenAI's fields, and those that clients of llama.cpp and vLLM add to any request."""

    IGNORED: ClassVar[frozenset[str]] = frozenset(
        {"cache_prompt", "cache_salt", "id_slot", "keep_alive", "min_keep", "n_cache_reuse", "n_discard", "n_keep"}
        | {"request_id", "return_progress", "sse_ping_interval", "t_max_prompt_ms", "timings_per_token", "verbose"}
        | {"include", "metadata", "prediction", "response_fields", "return_tokens", "store", "stream_options", "user"}
        # These only tune samplers that are refused below.
        | {"adaptive_decay", "dry_allowed_length", "dry_base", "dry_penalty_last_n", "dry_sequence_breakers"}
        | {"dynatemp_exponent", "mirostat_eta", "mirostat_tau", "xtc_threshold"}
    )
    REFUSED: ClassVar[Mapping[str, tuple[object, ...]]] = {
        **dict.fromkeys(("dry_multiplier", "dynatemp_range", "min_tokens", "mirostat", "n_probs"), (0,)),
        **dict.fromkeys(("no_repeat_ngram_size", "top_a", "xtc_probability"), (0,)),
        **dict.fromkeys(("length_penalty", "tfs_z", "typical_p"), (1,)),
        **dict.fromkeys(("adaptive_target", "top_n_sigma"), (-1,)),
        **dict.fromkeys(("grammar_lazy", "include_stop_str_in_output", "use_beam_search"), (False,)),
        **dict.fromkeys(("allowed_token_ids", "bad_words", "documents", "lora", "stop_token_ids"), ([],)),
        **dict.fromkeys(("guided_choice", "guided_grammar", "guided_json", "guided_regex", "structured_outputs"), ()),
        **dict.fromkeys(("chat_template", "multimodal_data", "prompt_logprobs", "truncate_prompt_tokens"), ()),
        **dict.fromkeys(("guided_json_object", "logits_processors", "prompt_embeds", "structural_tag"), ()),
        **dict.fromkeys(("grammar_triggers", "image_data", "preserved_tokens"), ([],)),
        **dict.fromkeys(("generation_prompt", "reasoning_budget_message"), ("",)),
        **dict.fromkeys(("post_sampling_probs", "safe_prompt"), (False,)),
        **dict.fromkeys(("include_reasoning", "parse_tool_calls", "skip_special_tokens"), (True,)),
        **dict.fromkeys(("add_special_tokens", "max_new_tokens", "random_seed", "repetition_detection"), ()),
        **dict.fromkeys(("enable_thinking", "thinking_budget", "thinking_token_budget"), ()),
        # The protocol's own names, which whoever knows it may try here.
        **dict.fromkeys(("choices", "max_lines", "min_indent", "penalty_window", "regex", "template_args"), ()),
        **dict.fromkeys(("format", "num_predict", "options", "think"), ("", {})),  # ollama's
    }

    max_completion_tokens: Limit | None = None
    max_tokens: Limit | None = None
    n_predict: Limit | None = None
    temperature: float | None = None
    top_k: Limit | None = None
    top_p: float | None = None
    min_p: float | None = None
    seed: Annotated[int, Meta(ge=-(2**63))] | None = None
    presence_penalty: float | None = None
    frequency_penalty: float | None = None
    repeat_penalty: float | None = None
    repetition_penalty: float | None = None
    repeat_last_n: Limit | None = None
    logit_bias: dict[str, float] | list[tuple[int, float | bool]] | None = None
    stop: str | list[str] | None = None
    ignore_eos: bool = False
    json_schema: JsonObject | None = None
    grammar: str | None = None
    samplers: list[Stage] | None = None

    def commands(self, ready: Ready, limit: int | None = None, **fields: Any) -> list[Generate]:
        """One for each choice. `fields` hold the input, and whatever else only the dialect knows."""
        self.note_images(fields.get("messages", ()))
        limit = first_given(limit, self.max_completion_tokens, self.max_tokens, self.n_predict, -1)
        given = self._sampling(ready) | {name: value for name, value in fields.items() if value is not None}
        if given.get("tool_choice", "auto") not in ("auto", "none"):
            given.pop("json_schema", None)  # a format is for text, and the reply will be a call
        command = Generate(max_tokens=ready.model.context if limit == -1 else limit, announce=True, **given)
        if self.seed == _DRAWN_SEED or (self.seed is None and not command.temperature):
            return [command] * self.num_copies
        # The same request must get the same answer, so one that names no seed gets one from its input.
        given_input = [command.text, command.tokens, command.messages, command.infill]
        seed = xxh64_intdigest(msgspec.json.encode(given_input)) if self.seed is None else self.seed
        return [msgspec.structs.replace(command, seed=(seed + index) % 2**64) for index in range(self.num_copies)]

    def _sampling(self, ready: Ready) -> JsonObject:
        """The request's fields, over the defaults that the model's file advises."""
        bias = self.logit_bias
        if isinstance(bias, list):
            bias = {str(token): _BANNED if amount is False else float(amount) for token, amount in bias}
        stops = [self.stop] if isinstance(self.stop, str) else self.stop or []
        given = {
            "temperature": self.temperature,
            "top_k": 0 if self.top_k == -1 else self.top_k,
            "top_p": self.top_p,
            "min_p": self.min_p,
            "presence_penalty": self.presence_penalty,
            "frequency_penalty": self.frequency_penalty,
            "repeat_penalty": first_given(self.repeat_penalty, self.repetition_penalty),
            "penalty_window": ready.model.context if self.repeat_last_n == -1 else self.repeat_last_n,
            "logit_bias": bias or None,
            "stop": [stop for stop in stops if stop] or None,
            "ignore_eos": self.ignore_eos,
            "json_schema": self.json_schema,
            "grammar": self.grammar or None,
        }
        fields = ready.model.sampling | {name: value for name, value in given.items() if value is not None}
        if self.samplers is not None:  # llama.cpp runs only the stages that this lists
            stages = {name: name for name in ("temperature", "top_k", "top_p", "min_p")}
            stages |= dict.fromkeys(("presence_penalty", "frequency_penalty", "repeat_penalty"), "penalties")
            fields = {
                name: value for name, value in fields.items() if name not in stages or stages[name] in self.samplers
            }
            if self.num_copies > 1:  # a lone answer is the likeliest one, but several have to be drawn
                fields.setdefault("temperature", 1.0)
        return fields


def first_given(*values: Any) -> Any:
    return next((value for value in values if value is not None), None)
