"""From a command's input to a session's tokens."""

from tokend.daemon.dispatch.conversations import Conversations
from tokend.daemon.engine.requests import Context, Prompt
from tokend.daemon.protocol.commands import WithInput
from tokend.models.text.infill import encode_infill
from tokend.models.text.tokenizer import Tokenizer


def build_prompt(
    command: WithInput, held: Context, tokenizer: Tokenizer, conversations: Conversations, limit: int | None
) -> Prompt:
    """An input far past `limit` tokens is refused here, unread. The engine refuses one that is only a little past."""
    if command.messages is not None:
        return Prompt(conversations.render(command, held, limit))
    kept = held.tokens if command.append else ()
    if command.tokens is not None:
        added = command.tokens
    elif (infill := command.infill) is not None:
        files = [(file.name, file.text) for file in infill.files]
        added = tokenizer.with_bos(encode_infill(tokenizer, infill.prefix, infill.suffix, files, limit).tokens)
    else:
        added = tokenizer.encode(command.text or "", command.special, continuation=bool(kept), limit=limit)
        if not kept:
            added = tokenizer.with_bos(added)
    return Prompt(Context([*kept, *added]), num_kept_tokens=len(kept))
