"""Labels each line of stdin, with a probability, by scoring the labels instead of generating one.

echo 'A wonderful film.' | python examples/classify.py positive negative [--model M]
"""

import argparse
import itertools
import math
import sys

from tokend.daemon import Client, Reply, commands

BATCH = 16


def submit(client: Client, session: str, text: str, labels: list[str]) -> tuple[Reply, Reply]:
    """The labels come first, so that they are computed once for all lines."""
    prompt = f'Categories: {", ".join(labels)}.\n\n"{text}"\n\nThe category of this text is'
    prefill = client.submit(commands.Prefill(session=session, text=prompt))
    return prefill, client.submit(commands.Score(session=session, continuations=[f" {label}" for label in labels]))


def shares(logprobs: list[float]) -> list[float]:
    weights = [math.exp(logprob - max(logprobs)) for logprob in logprobs]
    return [weight / sum(weights) for weight in weights]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("labels", nargs="+")
    parser.add_argument("--model")
    arguments = parser.parse_args()
    with Client.spawn(arguments.model) as client:
        while texts := [line.strip() for line in itertools.islice(sys.stdin, BATCH)]:
            batch = [submit(client, f"lane {lane}", text, arguments.labels) for lane, text in enumerate(texts)]
            for text, (prefill, score) in zip(texts, batch, strict=True):
                prefill.result()  # had it failed, the scores would be those of the lane's last text
                logprobs = [scored.logprob for scored in score.result().scores or ()]
                share, label = max(zip(shares(logprobs), arguments.labels, strict=True))
                print(f"{label}\t{share:.2f}\t{text}", flush=True)


if __name__ == "__main__":
    main()
