"""Chat replies in a real vocabulary that spells every marker in several tokens: calls, thoughts and their pieces."""

import json
import random

import jsonschema
import numpy as np
import pytest
from decoding_driver import Run, babbling, decoders_of, tokenizer_of

from tokend.daemon.decoding.decoder import Decoders
from tokend.daemon.decoding.replies import ReplySetting
from tokend.daemon.protocol.commands import Decode, FunctionName, NamedToolChoice
from tokend.kernels.sampling import Pick
from tokend.models.sandbox.pool import WorkerPool
from tokend.models.text.conventions import choose_convention

TEMPLATE = "{{ tools }} <tool_call> <think>\n\n</think>\n\n"  # enough to show Qwen's convention
ASKED = "<|im_start|>user\nIs it high tide?<|im_end|>\n<|im_start|>assistant\n"
THINKING = ASKED + "<think>\n"
END = "<|im_end|>"


def tool(name, **properties):
    parameters = {"type": "object", "properties": properties, "required": [*properties], "additionalProperties": False}
    return {"type": "function", "function": {"name": name, "parameters": parameters}}


def call(name, **arguments):
    return f"<tool_call>\n{json.dumps({'name': name, 'arguments': arguments})}\n</tool_call>"


TOOLS = [tool("tide", port={"enum": ["Brest", "Cork"]}), tool("wind", hours={"enum": [6, 12]})]
TIDE, WIND = call("tide", port="Brest"), call("wind", hours=6)


class Chat:
    """A model that wants to write `wish`, and babbles wherever it has been made to write something else."""

    def __init__(self, path, wish="", prompt=ASKED, tools=TOOLS, decoders=None, template=TEMPLATE):
        self.tokenizer, self.decoders = tokenizer_of(path), decoders or decoders_of(path)
        self.prompt = self.tokenizer.encode(prompt, special=True)
        self.setting = ReplySetting(choose_convention(self.tokenizer, template), tools, len(self.prompt), 0, True)
        self._script = self.prompt + self.tokenizer.encode(wish, special=True)
        self._babble = babbling(self.tokenizer.size)

    def model(self, context):
        logits = np.array(self._babble(context))
        if len(context) < len(self._script):
            logits[self._script[len(context)]] = 100
        return logits

    def reply(self, cuts=(200,), **options):
        """Decodes so many tokens at a time. Returns the last `done`, and keeps the events and the context."""
        self.context, self.events, self.accepted = self.prompt, [], 0
        options.setdefault("prediction", self._script[len(self.prompt) :])
        for count in cuts:
            run = Run(self.decoders, self.model, self.context, setting=self.setting, max_tokens=count, **options)
            done = run.finish()
            self.context, self.events = run.context, self.events + run.emitted
            self.accepted += done.accepted
            if done.finish != "length":
                self.check_pieces(done)
                break
        return done

    def check_pieces(self, done):
        assert "".join(event.content or "" for event in self.events) == done.content
        assert ("".join(event.reasoning or "" for event in self.events) or None) == done.reasoning
        streamed = {}
        for event in self.events:
            for piece in filter(None, [event.tool_call, *(event.more_tool_calls or ())]):
                assert (piece.index in streamed) == (piece.id is None) == (piece.name is None)
                first = {"id": piece.id, "type": "function", "function": {"name": piece.name, "arguments": ""}}
                streamed.setdefault(piece.index, first)["function"]["arguments"] += piece.arguments
        assert list(streamed.values()) == (done.tool_calls or [])

    @property
    def written(self):
        return self.tokenizer.decode(self.context[len(self.prompt) :])


def calls_in(done):
    return [(each["function"]["name"], json.loads(each["function"]["arguments"])) for each in done.tool_calls or ()]


def test_calls_that_fit_are_left_as_the_model_writes_them(smol):
    chat = Chat(smol, f"Hm.\n</think>\n\nLooking.\n{TIDE}\n{WIND}{END}", THINKING)
    done = chat.reply()
    assert (done.reasoning, done.content, done.finish, done.unenforced_tools) == ("Hm.", "Looking.", "eos", None)
    assert calls_in(done) == [("tide", {"port": "Brest"}), ("wind", {"hours": 6})] and chat.accepted > 20
    assert sum(event.tool_call is not None for event in chat.events) > 6


@pytest.mark.parametrize("wish", [call("tides", port="Brest"), call("tide", port="Paris"), call("wind"), "<tool_call>"])
def test_a_call_that_has_opened_is_made_to_fit(smol, wish):
    [(name, arguments)] = calls_in(Chat(smol, wish).reply(parallel_tool_calls=False))
    [schema] = [each["function"]["parameters"] for each in TOOLS if each["function"]["name"] == name]
    jsonschema.validate(arguments, schema)


def test_without_parallel_calls_the_reply_ends_after_one(smol):
    for options in {}, {"ignore_eos": True}:
        done = Chat(smol, f"{TIDE}\n{WIND}{END}").reply(parallel_tool_calls=False, **options)
        assert (calls_in(done), done.content, done.finish) == ([("tide", {"port": "Brest"})], "", "eos")


def test_a_named_tool_is_called_once(smol):
    choice = NamedToolChoice(type="function", function=FunctionName(name="tide"))
    done = Chat(smol, f"{TIDE}\n{TIDE}{END}", tools=TOOLS[:1]).reply(tool_choice=choice)
    assert (calls_in(done), done.finish) == ([("tide", {"port": "Brest"})], "eos")


def test_a_decode_that_ends_inside_a_call_keeps_its_worker(smol, monkeypatch):
    forks, fork = [], WorkerPool._fork
    monkeypatch.setattr(WorkerPool, "_fork", lambda pool, key: forks.append(key) or fork(pool, key))
    done = Chat(smol, TIDE + END, tools=[*TOOLS, tool("unseen")]).reply(cuts=[3] * 20, speculate=False)
    assert len(calls_in(done)) == 1 and len(forks) == 1


def test_a_stop_is_not_taken_for_a_deadline_that_falls_while_the_grammar_compiles(smol):
    chat = Chat(smol, TIDE + END)
    decoder = chat.decoders.open(Decode(stop=["<tool_call>"]), chat.prompt, 999, chat.setting)
    for token in chat.tokenizer.encode("<tool_call>"):
        decoder.draws(0)
        decoder.accept([Pick(token)])
    assert decoder.blocked and decoder.finish is None
    decoder.end("deadline")
    decoder.close()
    assert decoder.finish == "stop"


def test_a_mask_that_takes_many_new_lexer_states_is_not_refused(smol):
    text = "the printer jams on every duplex job"
    wish = f"<tool_call>\n<function=f>\n<parameter=x>\n{text}\n</parameter>\n</function>\n</tool_call>{END}"
    tools = [tool("f", x={"type": "string", "pattern": r"\S|\S\s{3}$", "maxLength": 2000})]
    done = Chat(smol, wish, tools=tools, template=TEMPLATE + "<function= <parameter=").reply()
    assert (calls_in(done), done.unenforced_tools) == ([("f", {"x": text})], None)


def test_with_no_call_allowed_one_stays_text(smol):
    done = Chat(smol, TIDE + END).reply(tool_choice="none")
    assert (done.content, done.tool_calls) == (TIDE, None)


def test_calls_that_only_the_end_confirms_come_on_the_last_event(smol):
    chat = Chat(smol, f"Hm.\n{TIDE}\n{WIND}{END}", THINKING)
    assert len(calls_in(chat.reply())) == 2 and chat.events[-1].more_tool_calls


def test_a_required_call_follows_a_thought_that_the_prompt_closes(smol):
    chat = Chat(smol, f"No need.{END}", THINKING)
    done = chat.reply(tool_choice="required", parallel_tool_calls=False)
    assert len(calls_in(done)) == 1 and done.reasoning is None
    assert done.text.startswith("<tool_call>") and chat.written == "\n</think>\n\n" + done.text


@pytest.mark.parametrize("budget", [0, 1, 5])
def test_a_budget_bounds_the_thought(smol, budget):
    words = ["one", " two", " three", " four", " five", " six", " seven"]
    chat = Chat(smol, "".join(words), THINKING, tools=[])
    done = chat.reply(cuts=[20], reasoning_budget=budget)
    assert chat.written.startswith("".join(words[:budget]) + "\n</think>\n\n")
    assert (done.reasoning or "") == "".join(words[:budget]) and ("</think>" in done.text) == (budget > 0)


def test_a_constraint_binds_the_answer_whatever_it_spells(smol):
    chat = Chat(smol, "Hm.", THINKING, tools=[])
    done = chat.reply(choices=[f"\n<think>{TIDE} "])
    assert done.text == done.content == f"\n<think>{TIDE} " and (done.reasoning, done.tool_calls) == (None, None)
    assert chat.written == "\n</think>\n\n" + done.text


@pytest.mark.parametrize("prompt", [ASKED, THINKING], ids=["may think", "must think"])
def test_with_a_budget_the_model_thinks_before_a_bound_answer_and_cannot_end_there(smol, prompt):
    chat = Chat(smol, THINKING.removeprefix(prompt) + f"Hm.{END}", prompt)
    done = chat.reply(choices=["yes", "no"], reasoning_budget=8)
    assert done.reasoning.startswith("Hm.") and done.content in ("yes", "no")
    done = chat.reply(tool_choice="required", parallel_tool_calls=False, reasoning_budget=8)
    assert done.reasoning.startswith("Hm.") and len(calls_in(done)) == 1


SCENES = {
    "calls": (f"Hm.\n</think>\n\nLooking.\n{TIDE}\n{WIND}{END}", THINKING, {}),
    "a wrong call": (f"So {call('tide', port='Paris')}", ASKED, {"parallel_tool_calls": False}),
    "required": ("No.", THINKING, {"tool_choice": "required", "parallel_tool_calls": False}),
    "a budget": (f"Hm, hm, hm, hm.\n</think>\n\n{TIDE}", THINKING, {"reasoning_budget": 4}),
    "both": ("", ASKED, {"reasoning_budget": 6, "tool_choice": "required", "parallel_tool_calls": False}),
    "a constraint": ("Hm.", THINKING, {"regex": "[a-z]{40}"}),
    "a constraint after a thought": ("Hm.\n</think>\n\nyes", THINKING, {"regex": "[a-z]{40}", "reasoning_budget": 30}),
    "a constraint after a budget": ("", ASKED, {"regex": "[a-z]{40}", "reasoning_budget": 5}),
}


@pytest.mark.parametrize("scene", SCENES)
def test_neither_speculation_nor_cuts_change_a_reply(smol, scene):
    wish, prompt, options = SCENES[scene]
    chat, rng = Chat(smol, wish, prompt), random.Random(0)
    options = options | {"temperature": 1.0, "seed": 5}
    if "regex" in options:
        options["constraint_from"] = len(chat.prompt)

    def outcome(cuts, **more):
        done = chat.reply(cuts, **options, **more)
        return chat.context, done.content, done.reasoning, done.tool_calls, done.finish

    plain = outcome([90], speculate=False)
    tokens = chat.context[len(chat.prompt) :]
    assert outcome([90]) == outcome([90], prediction=tokens) == plain and chat.accepted
    assert outcome([1] * 90) == plain
    assert outcome(rng.sample([2, 3, 4, 5, 6, 10] * 3, 18), prediction=tokens) == plain


@pytest.mark.parametrize("odd", [{"type": "string", "pattern": "(?<=a)b"}, {"$ref": "https://example.com/x"}])
def test_one_odd_tool_spoils_nothing(smol, odd):
    tools = [tool("odd", x=odd), *TOOLS]
    done = Chat(smol, call("odd", y=1) + END, tools=tools).reply()
    assert (calls_in(done), done.unenforced_tools) == ([("odd", {"y": 1})], ["odd"])
    done = Chat(smol, call("tide", port="Paris"), tools=tools).reply(parallel_tool_calls=False)
    assert calls_in(done)[0][1]["port"] in ("Brest", "Cork")


def test_parameters_that_are_not_an_object_are_reported(smol):
    odd = {"type": "function", "function": {"name": "odd", "parameters": {"type": "string"}}}
    done = Chat(smol, call("odd", y=1) + END, tools=[odd, *TOOLS]).reply()
    assert (calls_in(done), done.unenforced_tools) == ([("odd", {"y": 1})], ["odd"])


def test_a_schema_that_only_json_could_hold_is_reported(smol):
    odd = tool("odd", x={"type": "integer"})
    odd["function"]["parameters"]["patternProperties"] = {"^y": {"type": "integer"}}
    wish = "<tool_call>\n<function=odd>\n<parameter=x>\n1\n</parameter>\n</function>\n</tool_call>" + END
    done = Chat(smol, wish, tools=[odd, *TOOLS], template=TEMPLATE + "<function= <parameter=").reply()
    assert (calls_in(done), done.unenforced_tools) == ([("odd", {"x": 1})], ["odd"])


def test_a_schema_that_kills_the_worker_is_given_up_alone(smol):
    chain = {f"n{at}": {"type": "array", "items": {"$ref": f"#/$defs/n{at + 1}"}} for at in range(30_000)}
    odd = tool("odd", x={"$ref": "#/$defs/n0"})
    odd["function"]["parameters"]["$defs"] = chain | {"n30000": {}}
    done = Chat(smol, call("tide", port="Paris"), tools=[odd, TOOLS[0]]).reply(parallel_tool_calls=False)
    assert calls_in(done)[0][1]["port"] in ("Brest", "Cork") and done.unenforced_tools == ["odd"]


def test_a_reply_with_no_call_needs_no_worker(smol, monkeypatch):
    monkeypatch.delattr("tokend.daemon.decoding.constraints.constraint.WorkerPool")
    chat = Chat(smol, 'It is {"name": "high"}.' + END, decoders=Decoders(tokenizer_of(smol)))
    assert chat.reply(reasoning_budget=4).content == 'It is {"name": "high"}.'


def test_pieces_leave_out_a_stop_string(smol):
    done = Chat(smol, "Hm.</think>It is high. Or not", THINKING).reply(stop=". Or")
    assert (done.reasoning, done.content, done.finish) == ("Hm.", "It is high", "stop")
