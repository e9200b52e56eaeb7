"""Which checkpoints are worth their memory."""

from collections.abc import Sequence

from tokend.daemon.engine.memory.tree import Checkpoint, Page

INTERVAL = 256
RECENT = 1024 + INTERVAL  # an edit within the last 1,024 tokens finds a checkpoint at most INTERVAL before it
PROMPT_ENDS = 4  # checkpoints off the interval that a context keeps


def on_schedule(position: int, end: int) -> bool:
    """Every INTERVAL near a context's end; further back, two each time that the distance doubles."""
    distance = end - position
    spacing = INTERVAL if distance <= RECENT else 1 << (distance.bit_length() - 2)
    return position % spacing == 0


def outdated(path: Sequence[Page], end: int) -> list[Checkpoint]:
    """The checkpoints that a context no longer needs, leaving alone where others share its path or branch off it."""
    found, prompt_ends = [], 0
    for page in reversed(path):
        if sum(page.ref_counts) > 1:
            break
        for checkpoint in reversed(page.own_checkpoints()):
            if checkpoint.position > end or on_schedule(checkpoint.position, end):
                continue
            prompt_ends += 1
            forks = page.parent is not None and len(page.parent.children) > 1
            if checkpoint.position % INTERVAL == 0 or (prompt_ends > PROMPT_ENDS and not forks):
                found.append(checkpoint)
    return found
