"""Real text for the races in which drafts matter. Each turn has a request of its own."""

import inspect
import random
import string
import sys
from fnmatch import filter as filter_names

from tokend.daemon.client import Client
from tokend.daemon.protocol.commands import Generate, Tokenize

EDITED = (string.capwords, filter_names, string.Template.substitute, random.Random.triangular, inspect.getmro)
QUESTIONS = (
    "How would I get started with {}?",
    "Describe {} in one paragraph.",
    "List some common mistakes in {}.",
    "Draft a note to a friend who asked about {}.",
)
EARLIER_TOPICS = ("swimming", "saving for a house", "SQL", "pottery", "public speaking", "camping", "tea", "astronomy")
NEW_TOPICS = ("beekeeping", "learning Spanish", "running", "home networking", "painting", "fishing", "meal planning")


def edit_request(client: Client, turn: int) -> list[int]:
    """Up to the new name: all that follows it can be copied."""
    if turn >= len(EDITED):
        sys.exit(f"the rewrite has {len(EDITED)} turns at most: the daemon would remember its answer to a repeated one")
    code = inspect.cleandoc("\n" + inspect.getsource(EDITED[turn]))
    question = f"```python\n{code}\n```\nWrite this function again, unchanged but for its name."
    parts = Tokenize(messages=[{"role": "user", "content": question}]), Tokenize(text="```python\ndef better(")
    return [token for part in parts for token in client.call(part).tokens or ()]


def ordinary_question(client: Client, turn: int) -> list[int]:
    """On a topic that `give_earlier_answers` leaves out. The first 28 turns all differ."""
    return _question(client, QUESTIONS[turn % len(QUESTIONS)], NEW_TOPICS[turn % len(NEW_TOPICS)])


def give_earlier_answers(client: Client) -> None:
    prompts = [_question(client, question, topic) for question in QUESTIONS for topic in EARLIER_TOPICS]
    for reply in [client.submit(Generate(tokens=prompt, max_tokens=128)) for prompt in prompts]:
        reply.result()


def _question(client: Client, question: str, topic: str) -> list[int]:
    return client.call(Tokenize(messages=[{"role": "user", "content": question.format(topic)}])).tokens or []
