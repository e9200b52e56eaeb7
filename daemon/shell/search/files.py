"""The files under some paths, less what is hidden and what git would ignore."""

import os
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

from pathspec import GitIgnoreSpec

from tokend.kernels.errors import BadRequest

Rules = list[tuple[Path, GitIgnoreSpec]]  # each with the folder that its patterns are relative to; later ones win
OnFault = Callable[[str, str], None]  # with a path that is left out, and why


def walk(folder: str, on_fault: OnFault) -> Iterator[str]:
    """In order of name, spelt from `folder` as it was given. Links are not followed."""
    real = Path(folder).resolve()
    return _walk(folder, real, _outer_rules(real), on_fault)


def _walk(folder: str, real: Path, rules: Rules, on_fault: OnFault) -> Iterator[str]:
    try:
        entries = sorted(os.scandir(folder), key=lambda entry: entry.name)
    except OSError as error:
        on_fault(folder, str(error.strerror))
        return
    rules = _with_own_rules(real, rules)
    for entry in entries:
        is_folder = entry.is_dir(follow_symlinks=False)
        if entry.name.startswith(".") or _is_ignored(real / entry.name, is_folder, rules):
            continue
        path = entry.name if folder == "." else entry.path
        if is_folder:
            yield from _walk(path, real / entry.name, rules, on_fault)
        elif entry.is_file(follow_symlinks=False):
            yield path


def _outer_rules(folder: Path) -> Rules:
    """Those from above a folder: up to its repository's root, or outside a repository up to the working folder."""
    lineage = [folder, *folder.parents]
    top = next((one for one in lineage if os.path.lexists(one / ".git")), Path.cwd())
    rules: Rules = []
    for parent in reversed(folder.parents):
        if top in lineage and parent.is_relative_to(top):
            rules = _with_own_rules(parent, rules)
    return [] if _is_ignored(folder, True, rules) else rules  # asked for by name, so it is not to come out empty


def _with_own_rules(folder: Path, rules: Rules) -> Rules:
    if os.path.lexists(folder / ".git"):  # a repository within another keeps only its own rules
        rules = _read(folder, [folder / ".git/info/exclude"])
    return rules + _read(folder, [folder / ".gitignore"])


def _read(folder: Path, files: Sequence[Path]) -> Rules:
    rules = []
    for file in filter(os.path.isfile, files):
        try:
            lines = file.read_text("utf-8-sig", "surrogateescape").split("\n")
            rules.append((folder, GitIgnoreSpec.from_lines(lines)))
        except (OSError, ValueError) as error:
            raise BadRequest(f"cannot tell which files {file} ignores: {error}") from None
    return rules


def _is_ignored(path: Path, is_folder: bool, rules: Rules) -> bool:
    for folder, spec in reversed(rules):
        verdict = spec.check_file(path.relative_to(folder).as_posix() + "/" * is_folder).include
        if verdict is not None:
            return verdict
    return False
