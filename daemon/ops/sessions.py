"""`snapshot`, `restore`, `rewind` and `drop`. The code for files is imported when one is first named."""

import os
from array import array
from collections.abc import Hashable
from functools import partial
from pathlib import Path

from tokend.daemon.engine.disk import locate
from tokend.daemon.engine.images import NO_IMAGES
from tokend.daemon.engine.memory.cache import BlockLock
from tokend.daemon.engine.memory.tree import RefKind
from tokend.daemon.engine.request import Op, Request, Turn
from tokend.daemon.engine.scheduling.sequences import LoadSequence, Sequence
from tokend.daemon.ops.runtime import Runtime, off_thread, require_tokens, session_of
from tokend.daemon.protocol.commands import Drop, Restore, Rewind, Snapshot
from tokend.kernels.errors import BadRequest


def snapshot(command: Snapshot, request: Request, runtime: Runtime) -> Op[None]:
    yield Turn(session_of(command), _resource(command))
    require_tokens(request, "snapshot")
    yield from runtime.last_hidden_row(request)
    engine, session = runtime.engine, request.session
    if command.name is not None:
        request.done.bytes = engine.registry.pin(command.name, session, command.ttl_s).bytes
        return
    from tokend.daemon.storage.snapshots import Context, write_snapshot

    context = Context(session.tokens, session.conversation, runtime.vision.saved(session.images))
    match = engine.cache.tree.find(session.tokens)
    state = locate(engine.cache.tree, match, match.checkpoint)
    lock = BlockLock(engine.cache, match.blocks(), RefKind.RUNNING)
    try:
        request.done.bytes = yield from off_thread(
            partial(write_snapshot, engine.origin, _path(command), context, state)
        )
    finally:
        lock.release()


def restore(command: Restore, request: Request, runtime: Runtime) -> Op[None]:
    yield Turn(session_of(command), _resource(command), light=command.name is not None)
    engine, session = runtime.engine, request.session
    engine.registry.reserve(request.turn.session, session)
    if command.name is not None:
        named = engine.registry.snapshot(command.name)
        session.set(named.tokens, named.images, named.conversation, disk_cache=named.disk_cache)
        return
    from tokend.daemon.storage.snapshots import open_snapshot

    with (yield from off_thread(partial(open_snapshot, engine.origin, _path(command)))) as file:
        runtime.require_room(len(file.context.tokens), f"the snapshot {_path(command)}")
        tokens = saved_tokens = array("i", file.context.tokens)
        images = NO_IMAGES
        if saved := file.context.images:
            tokens, images = yield from off_thread(
                lambda: runtime.vision.store().restore(saved_tokens, saved, _path(command))
            )
            runtime.require_room(images.reach, f"the snapshot {_path(command)}")
        if file.hidden is None or tokens != saved_tokens:  # it was made under other arithmetic or preprocessing
            yield from runtime.run(Sequence(request, tokens, images, len(tokens)))
        else:
            loading = LoadSequence(request, tokens, len(tokens), file.window_start, partial=False)
            yield [loading]
            if target := loading.target():
                yield from off_thread(partial(file.fill, *target))
                loading.filled(file.hidden)
        session.set(tokens, images, file.context.conversation, disk_cache=True)


def rewind(command: Rewind, request: Request, runtime: Runtime) -> Op[None]:
    yield Turn(session_of(command), light=True)
    session = request.session
    if command.position > len(session.tokens):
        raise BadRequest(f"`position` is {command.position}, but the session holds {len(session.tokens)} tokens")
    tokens = session.tokens[: command.position]
    session.set(tokens, session.images.cut(tokens), None, session.num_computed_tokens, disk_cache=session.disk_cache)


def drop(command: Drop, request: Request, runtime: Runtime) -> Op[None]:
    if command.name is None:
        yield Turn(session_of(command), light=True)
        runtime.engine.registry.drop_session(request.turn.session)
    else:
        yield Turn(None, command.name, light=True, reports_session=False)
        runtime.engine.registry.drop_snapshot(command.name)


def _path(command: Snapshot | Restore) -> Path:
    return Path(os.path.expanduser(command.path or ""))


def _resource(command: Snapshot | Restore) -> Hashable:
    """A name is a string and a file is a Path, so the two are never taken for each other."""
    if command.name is not None:
        return command.name
    from tokend.daemon.storage.snapshots import snapshot_path

    return snapshot_path(_path(command))
