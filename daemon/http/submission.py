"""Hands an answer's commands to the daemon, and refuses those that it would run only in part."""

from collections.abc import Callable
from contextlib import AsyncExitStack
from itertools import pairwise

from msgspec.structs import replace

from tokend.daemon.async_client import AsyncClient, AsyncReply
from tokend.daemon.http.answers import Answer, Choice
from tokend.daemon.http.errors import Refusal
from tokend.daemon.protocol.events import Progress, Token
from tokend.daemon.protocol.rules import forces_call


async def submit(answer: Answer, choices: list[Choice], client: AsyncClient, stack: AsyncExitStack) -> list[AsyncReply]:
    """Returns once the daemon has accepted all their commands. Leaving `stack` cancels them."""
    try:
        replies = [await stack.enter_async_context(client.submit(choice.command)) for choice in choices]
    except RecursionError:
        raise Refusal("the body nests too deeply; flatten it", 413) from None
    for choice, reply in zip(choices, replies, strict=True):
        _accept(answer, choice, await anext(reply.events()))
    return replies


async def check_later_prompts(answer: Answer, num_lanes: int, client: AsyncClient) -> None:
    """Has the daemon accept each prompt that must wait for a lane, so that a bad one is refused before any answer."""
    unseen = [
        choice
        for before, choice in pairwise(answer.choices[num_lanes - 1 :])
        if replace(choice.command, seed=before.command.seed) != before.command
    ]
    for start in range(0, len(unseen), num_lanes):
        async with AsyncExitStack() as stack:
            await submit(answer, unseen[start : start + num_lanes], client, stack)


def _accept(answer: Answer, choice: Choice, announcement: Token | Progress) -> None:
    """Refuses a conversation if the model would not see what it is told, or which tools it may call."""
    assert isinstance(announcement, Progress)
    command, choice.num_prompt_tokens = choice.command, announcement.total
    for name in announcement.omitted or ():
        unshown = f"this model's chat template cannot show `{answer.names.get(name, name)}`"
        if name == "tools":
            if command.tool_choice == "auto":
                raise Refusal(f"{unshown}; leave them out, or use a model that calls tools", code="unsupported")
            if forces_call(command):
                answer.warn(f"{unshown}, so the call was only held to their schemas")
        elif (role := (command.messages or [])[int(name.removeprefix("messages[")[:-1])]["role"]) == "assistant":
            # The model's own words can cause this, as by spelling `</think>`. A refusal would end the conversation.
            answer.warn(f"{unshown}, an earlier reply, in full")
        else:
            raise Refusal(f"{unshown}, of the role {role}, in any form; use another model", code="unsupported")


async def choose_calls_or_formats(answer: Answer, client: AsyncClient, on_acceptance: Callable[[], None]) -> None:
    """With both tools and a format, the APIs let the model choose, while the daemon's constraint would bar a call.

    So such a reply is first run with no format, as far as its first piece of text or of a call. If that is a call,
    the format is left out, and the same command then gives the same call.
    """
    undecided = {
        choice: command
        for choice in answer.choices
        if (command := choice.command).json_schema is not None and command.tools and command.tool_choice == "auto"
    }
    for choice, command in undecided.items():
        choice.command = replace(command, json_schema=None)
        async with AsyncExitStack() as stack:
            [reply] = await submit(answer, [choice], client, stack)
            on_acceptance()
            async for event in reply.events():
                if isinstance(event, Progress):
                    choice.admit(event)
                elif event.content or event.tool_call:
                    choice.command = command if event.content else choice.command
                    break
            else:
                choice.command = command
