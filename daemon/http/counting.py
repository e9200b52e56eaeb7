"""Routes that read the model's vocabulary and generate nothing."""

import os

from tokend.daemon.async_client import AsyncClient
from tokend.daemon.http.answers import Answer, WholeAnswer
from tokend.daemon.http.bodies import Body
from tokend.daemon.protocol.commands import Generate, Tokenize


def unused_session() -> str:
    """`tokenize` and `detokenize` create no session, but wait behind the other commands that name theirs."""
    return f"http {os.urandom(8).hex()}"


async def count_tokens(body: Body, command: Generate, client: AsyncClient, **fields: object) -> Answer:
    """The length of that command's prompt."""
    given = {name: getattr(command, name) for name in ("messages", "tools", "template_args")}
    done = await client.call(Tokenize(session=unused_session(), **given))
    if done.omitted:
        unshown = ", ".join(body.names.get(name, name) for name in done.omitted)
        body.warnings.append(f"this model's chat template cannot show {unshown}")
    return WholeAnswer(body, fields | {"input_tokens": len(done.tokens or ())})
