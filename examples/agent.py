"""An agent that runs a small warehouse: the model calls tools until it can answer. Calls are shown on stderr.

python examples/agent.py 'How many bolts are in stock?' [--model M]
"""

import argparse
import json
import sys
from collections.abc import Callable
from typing import Any

from tokend.daemon import Client, commands

MAX_TURNS = 8
STOCK = {"bolts": 140, "nuts": 12, "washers": 75}
ITEM = {"type": "string", "enum": list(STOCK)}
QUANTITY = {"type": "integer", "minimum": 1}


def count_stock(item: str) -> dict[str, Any]:
    """Count how many of an item are in stock."""
    return {"item": item, "in_stock": STOCK[item]}


def place_order(item: str, quantity: int) -> dict[str, Any]:
    """Order more of an item."""
    STOCK[item] += quantity
    return {"item": item, "ordered": quantity}


def describe(function: Callable[..., object], **properties: object) -> dict[str, Any]:
    parameters = {"type": "object", "properties": properties, "required": list(properties)}
    return {
        "type": "function",
        "function": {"name": function.__name__, "description": function.__doc__, "parameters": parameters},
    }


FUNCTIONS: dict[str, Callable[..., object]] = {"count_stock": count_stock, "place_order": place_order}
TOOLS = [describe(count_stock, item=ITEM), describe(place_order, item=ITEM, quantity=QUANTITY)]


def run_call(call: dict[str, Any]) -> dict[str, Any]:
    """The daemon has held the call to the tools' schemas, so its name and arguments need no checking."""
    name, arguments = call["function"]["name"], call["function"]["arguments"]
    result = json.dumps(FUNCTIONS[name](**json.loads(arguments)))
    print(f"{name} {arguments} -> {result}", file=sys.stderr)
    return {"role": "tool", "tool_call_id": call["id"], "content": result}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("task")
    parser.add_argument("--model", default="ibm-granite/granite-4.0-350m")
    arguments = parser.parse_args()
    messages: list[dict[str, Any]] = [{"role": "user", "content": arguments.task}]
    with Client.spawn(arguments.model) as client:
        for _ in range(MAX_TURNS):
            # The session holds the conversation, the model's replies included, so each turn sends only what is new.
            reply = client.submit(commands.Generate(session="agent", append=True, messages=messages, tools=TOOLS))
            for token in reply:
                print(token.content or "", end="", flush=True)
            if not (calls := reply.result().tool_calls):
                print()
                return
            messages = [run_call(call) for call in calls]
    sys.exit(f"the model was still calling tools after {MAX_TURNS} turns")


if __name__ == "__main__":
    main()
