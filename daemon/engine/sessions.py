"""Named sessions and snapshots: their tokens, and their locks on the cache."""

import time
from array import array

import xxhash
from msgspec import Struct

from tokend.daemon.engine.images import NO_IMAGES, PromptImages
from tokend.daemon.engine.memory.cache import BlockLock, Cache
from tokend.daemon.engine.memory.tree import RefKind, Tokens
from tokend.daemon.engine.request import Priority
from tokend.daemon.protocol import limits
from tokend.kernels.errors import NotFound, TooLarge


class Session:
    def __init__(self) -> None:
        self.tokens: Tokens = array("i")  # replaced, never changed in place
        self.images = NO_IMAGES
        self.conversation: bytes | None = None  # JSON that the engine stores unread
        self.num_computed_tokens = 0  # leading tokens that have been through the model; a decode's last has not
        self.disk_cache = True  # false while it holds tokens that a command kept off the disk
        self.priority = Priority.BACKGROUND  # the most urgent that has used it
        self.written = False  # until then it is only reserved, and ends with its request
        self.lock: BlockLock | None = None

    @property
    def digest(self) -> str:
        return xxhash.xxh3_128_hexdigest(self.tokens)

    def set(
        self,
        tokens: Tokens,
        images: PromptImages,
        conversation: bytes | None,
        num_computed_tokens: int | None = None,
        *,
        disk_cache: bool,
    ) -> None:
        self.unlock()
        self.tokens, self.images, self.conversation, self.written = tokens, images, conversation, True
        self.disk_cache = disk_cache
        self.num_computed_tokens = len(tokens) if num_computed_tokens is None else min(num_computed_tokens, len(tokens))

    def unlock(self) -> None:
        if self.lock:
            self.lock.release()
            self.lock = None


class NamedSnapshot(Struct, frozen=True):
    tokens: Tokens
    images: PromptImages
    conversation: bytes | None
    disk_cache: bool
    lock: BlockLock
    bytes: int
    expires: float | None


class Registry:
    def __init__(self, cache: Cache) -> None:
        self.sessions: dict[str, Session] = {}
        self.snapshots: dict[str, NamedSnapshot] = {}
        self.next_expiry: float | None = None
        self._cache = cache

    def session(self, name: str | None) -> Session:
        """One that does not exist is empty."""
        return (self.sessions.get(name) if name is not None else None) or Session()

    def reserve(self, name: str | None, session: Session) -> None:
        """Counts a session that is about to be written against the limit."""
        if name is not None and name not in self.sessions:
            if len(self.sessions) >= limits.SESSIONS:
                raise TooLarge(f"`session` {name!r} would be one more than the limit of {limits.SESSIONS}; drop some")
            self.sessions[name] = session

    def settle(self, name: str | None, session: Session, priority: Priority) -> None:
        """After a request, a named session keeps whatever the cache has of its state."""
        if name is None or self.sessions.get(name) is not session:
            return
        if not session.written:
            del self.sessions[name]
        elif session.lock is None or priority < session.priority:
            session.unlock()
            session.priority = min(session.priority, priority)
            session.lock = self._cache.keep_idle(session.tokens, session.priority)

    def drop_session(self, name: str | None) -> None:
        if name not in self.sessions:
            raise NotFound(f"there is no session {name!r} to drop; `stats` lists them")
        self.sessions.pop(name).set(array("i"), NO_IMAGES, None, disk_cache=True)

    def snapshot(self, name: str) -> NamedSnapshot:
        if name not in self.snapshots:
            raise NotFound(f"there is no snapshot {name!r}: it was never made, was dropped, or outlived its `ttl_s`")
        return self.snapshots[name]

    def pin(self, name: str, session: Session, ttl_s: float | None) -> NamedSnapshot:
        """The cache must hold all of the session's state."""
        if name not in self.snapshots and len(self.snapshots) >= limits.SNAPSHOTS:
            raise TooLarge(f"the snapshot {name!r} would be one more than the limit of {limits.SNAPSHOTS}; drop some")
        lock = BlockLock(self._cache, self._cache.tree.find(session.tokens).blocks(), RefKind.SNAPSHOT)
        if name in self.snapshots:
            self.snapshots[name].lock.release()
        expires = None if ttl_s is None else time.monotonic() + ttl_s
        if expires is not None and (self.next_expiry is None or expires < self.next_expiry):
            self.next_expiry = expires
        self.snapshots[name] = NamedSnapshot(
            session.tokens, session.images, session.conversation, session.disk_cache, lock, lock.bytes, expires
        )
        return self.snapshots[name]

    def drop_snapshot(self, name: str) -> None:
        self.snapshot(name).lock.release()
        del self.snapshots[name]

    def expire(self) -> None:
        if self.next_expiry is None or (now := time.monotonic()) < self.next_expiry:
            return
        expiries = {name: snapshot.expires for name, snapshot in self.snapshots.items() if snapshot.expires is not None}
        for name, expires in expiries.items():
            if expires <= now:
                self.drop_snapshot(name)
        self.next_expiry = min((expires for expires in expiries.values() if expires > now), default=None)
