"""Excerpts of the files that the user was in last, to show the model beside the current one."""

from fnmatch import fnmatch
from itertools import islice
from pathlib import PurePath

from tokend.daemon.lsp.document import Document
from tokend.daemon.protocol.commands import InfillFile

EXCERPT_CHARS = 1500

_REMEMBERED = 32
# The model could copy a secret from one of these into code that is then published.
_SECRET_NAMES = (
    *(".env", ".env.*", "*.env", ".envrc", ".netrc", ".npmrc", ".pypirc"),
    *("*.pem", "*.key", "id_*sa", "id_ed25519", "*credentials", "credentials.json", "secrets.*ml", "secrets.json"),
)


class RecentFiles:
    def __init__(self) -> None:
        self._used: dict[str, Document | InfillFile] = {}  # by URI, the latest last. A closed one is its excerpt

    def use(self, document: Document) -> None:
        name = PurePath(document.name).name.lower()
        if document.uri.startswith("file:") and not any(fnmatch(name, secret) for secret in _SECRET_NAMES):
            self._used.pop(document.uri, None)
            self._used[document.uri] = document
            if len(self._used) > _REMEMBERED:
                del self._used[next(iter(self._used))]

    def close(self, document: Document) -> None:
        if document.uri in self._used:
            self._used[document.uri] = _excerpt(document)

    def beside(self, document: Document, count: int) -> list[InfillFile]:
        """In the order of their names, which going back and forth between them does not change."""
        others = (used for uri, used in reversed(self._used.items()) if uri != document.uri)
        files = (_excerpt(used) if isinstance(used, Document) else used for used in others)
        return sorted(islice((file for file in files if file.text.strip()), count), key=lambda file: file.name)


def _excerpt(document: Document) -> InfillFile:
    """Whole lines around the cursor, or the whole file if it is short."""
    point = document.cursor._replace(column=0)
    before, after = document.before(point, EXCERPT_CHARS + 1), document.after(point, EXCERPT_CHARS + 1)
    if len(before) > (share := max(EXCERPT_CHARS // 2, EXCERPT_CHARS - len(after))):
        before = before[-share:].partition("\n")[2]
    if len(after) > (share := EXCERPT_CHARS - len(before)):
        after = after[: after.rfind("\n", 0, share) + 1]
    return InfillFile(document.name, before + after)
