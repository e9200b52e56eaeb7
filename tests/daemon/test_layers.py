"""Which package may import which, and what the public API is."""

import ast
import importlib
import re
from graphlib import TopologicalSorter
from pathlib import Path

import pytest

import tokend.daemon

ROOT = Path(__file__).parents[2]

BASE = {"kernels", "models", "daemon.protocol", "daemon.version", "daemon.lazy"}
CORE = BASE | {"daemon.config", "daemon.faults", "daemon.storage", "daemon.decoding"}
CLIENTS = BASE | {f"daemon.{name}" for name in ("link", "client", "async_client", "background", "defaults", "log")}
CLIENTS |= {f"daemon.{name}" for name in ("flags", "selection", "settings")}
# All that each part may import from outside itself.
MAY_IMPORT = {
    "kernels": set(),
    "models": {"kernels"},
    "daemon.protocol": {"kernels.errors"},
    "daemon.storage": BASE,
    "daemon.decoding": BASE,
    "daemon.engine": CORE - {"daemon.protocol"}
    | {f"daemon.protocol.{name}" for name in ("events", "limits", "stats")}
    | {"daemon.protocol.commands.BaseCommand"},
    "daemon.ops": CORE | {"daemon.engine"},
    "daemon.draft_sources": CORE | {"daemon.defaults"},
    "daemon.service": CORE | {"daemon.engine", "daemon.ops", "daemon.draft_sources"},
    "daemon.encoder_service": CORE | {"daemon.engine", "daemon.ops", "daemon.service"},
    "daemon.link": {"kernels.errors", "daemon.protocol"},
    "daemon.client": {"kernels.errors", "daemon.protocol", "daemon.link", "daemon.background"},
    "daemon.async_client": {
        "kernels.errors",
        "models.cancellation",
        "daemon.protocol",
        "daemon.link",
        "daemon.background",
    },
    "daemon.background": CLIENTS,
    "daemon.shell": CLIENTS | {"daemon.storage.private_files", "daemon.quick_imports"},
    "daemon.lsp": CLIENTS,
    "daemon.http": CLIENTS,
}


def imports_by_module():
    """Imports inside functions count too. `from a import b` is an import of `a.b`."""
    found = {}
    for package in ("daemon", "models", "kernels"):
        for path in (ROOT / package).rglob("*.py"):
            names = found[".".join(path.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__")] = set()
            for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
                if isinstance(node, ast.Import | ast.ImportFrom):
                    prefix = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
                    dotted = [prefix + alias.name for alias in node.names]
                    names.update(name.removeprefix("tokend.") for name in dotted if name.startswith("tokend."))
    return found


IMPORTS = imports_by_module()


def within(name, part):
    return name == part or name.startswith(f"{part}.")


@pytest.mark.parametrize("part", MAY_IMPORT)
def test_a_part_imports_only_from_below(part):
    modules, allowed = [module for module in IMPORTS if within(module, part)], MAY_IMPORT[part] | {part}
    strays = [(each, name) for each in modules for name in IMPORTS[each] if not any(within(name, ok) for ok in allowed)]
    assert modules and strays == []


@pytest.mark.parametrize("part", ["shell", "serving", "ops", "protocol", "storage"])
def test_a_part_has_no_import_circle(part):
    graph = {
        module: {name if name in IMPORTS else name.rpartition(".")[0] for name in names}
        for module, names in IMPORTS.items()
        if within(module, f"daemon.{part}")
    }
    assert set(TopologicalSorter(graph).static_order()) >= set(graph)


def test_the_public_names_exist_and_the_docs_list_just_them():
    section = (ROOT / "docs/python.md").read_text(encoding="utf-8").partition("## The API")[2].partition("\n## ")[0]
    assert sorted(re.findall(r"^\| `(\w+)` \|", section, re.MULTILINE)) == sorted(tokend.daemon.__all__)
    assert all(getattr(tokend.daemon, name) for name in tokend.daemon.__all__) and not hasattr(tokend.daemon, "Engine")


@pytest.mark.parametrize(
    ("module", "names"),
    [
        ("daemon.client", "Client Reply Disconnected SERVE exception_for"),
        (
            "daemon.protocol.commands",
            "Prefill Decode Generate Snapshot Restore Rewind Logits Score Tokenize Detokenize",
        ),
        ("daemon.protocol.commands", "Drop Cancel Stats Shutdown Infill InfillFile Command"),
        ("daemon.protocol.events", "Ready Progress Token Done Error Event ModelInfo Alternative Scored Timings"),
        ("daemon.protocol.events", "Counters MemoryStats SessionStats SnapshotStats TickStats PROTOCOL encode_line"),
        ("kernels.errors", "TokendError BadJson BadRequest TooLarge NotFound ContextOverflow StaleState BadModel"),
        ("kernels.errors", "BadSnapshot ModelMismatch Unsupported OutOfMemory IOFailure ShuttingDown"),
    ],
)
def test_what_a_release_offered_can_still_be_imported(module, names):
    assert set(names.split()) <= set(vars(importlib.import_module(f"tokend.{module}")))
