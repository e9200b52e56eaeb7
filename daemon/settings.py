"""The configuration file, which docs/configuration.md describes. All of it is checked whenever it is read."""

from __future__ import annotations

import os
import re
from functools import cached_property
from typing import TYPE_CHECKING

from tokend.kernels.device_names import device_names
from tokend.kernels.errors import BadRequest, IOFailure, TooLarge
from tokend.models.cache import users_folder
from tokend.models.stored import split_quant

if TYPE_CHECKING:
    import argparse

MAX_BYTES = 1 << 20

Flags = dict[str, list[str]]  # by name, the words for `serve`; none for a switch that is turned off

_SECTIONS = ("model", "aliases", "flags", "models")
# These say how one process is run, and the commands that start a background daemon choose them.
_NOT_SETTINGS = ("model", "listen", "cache-dir", "fail-fast", "trace")


class Settings:
    """Empty if there is no file."""

    def __init__(self) -> None:
        self.path = os.path.join(users_folder("XDG_CONFIG_HOME", "~/.config"), "config.toml")
        document = self._read()
        for key in document:
            if key not in _SECTIONS:
                raise self._fault(key, "the file takes `model`, [aliases], [flags] and [models.NAME], and no other key")
        self.model = self._model("model", document["model"]) if "model" in document else None
        self.aliases: dict[str, str] = {}
        for name, target in self._table("aliases", document.get("aliases", {})).items():
            self.aliases[name] = self._alias(name, target)
        self.flags = self._flags("flags", document.get("flags", {}))
        self.models: dict[str, Flags] = {}
        for name, flags in self._table("models", document.get("models", {})).items():
            key = f'models."{name}"'
            self.models.setdefault(self._model(key, name), {}).update(self._flags(key, flags))

    def alias(self, name: str) -> str | None:
        """As the file spells it. Like a model's name, it may be typed in any case."""
        return next((alias for alias in self.aliases if alias.casefold() == name.casefold()), None)

    def _read(self) -> dict[str, object]:
        try:
            with open(self.path, "rb") as file:
                data = file.read(MAX_BYTES + 1)
        except (FileNotFoundError, NotADirectoryError):
            return {}
        except OSError as error:
            raise IOFailure(f"cannot read {self.path}: {error.strerror}") from None
        if len(data) > MAX_BYTES:
            raise TooLarge(f"{self.path} is over {MAX_BYTES >> 20} MiB, too large for a configuration file")
        import tomllib

        try:
            return tomllib.loads(data.decode("utf-8-sig"))
        except UnicodeDecodeError as error:
            line = data.count(b"\n", 0, error.start) + 1
            raise BadRequest(f"{self.path}: line {line} is not UTF-8; save the file as UTF-8, as TOML asks") from None
        except (ValueError, RecursionError) as error:
            raise BadRequest(f"{self.path} is not valid TOML: {error}") from None

    def _fault(self, key: str, cause: str) -> BadRequest:
        return BadRequest(f"{self.path}: {key}: {cause}")

    def _table(self, key: str, value: object) -> dict[str, object]:
        if not isinstance(value, dict):
            raise self._fault(key, f"expected a table, headed [{key}], got {value!r}")
        return value

    def _model(self, key: str, value: object) -> str:
        """A relative path is meant from the file's own folder."""
        if isinstance(value, dict):
            raise self._fault(key, "expected a model's name, got a table; put a name that has dots in quotes")
        if not isinstance(value, str) or not value or value != value.strip() or not value.isprintable():
            raise self._fault(key, f"expected a model's name or path, in quotes, got {value!r}")
        if value.startswith(".") or split_quant(value)[0].endswith(".gguf"):
            return os.path.normpath(os.path.join(os.path.dirname(self.path), os.path.expanduser(value)))
        return os.path.expanduser(value)

    def _alias(self, name: str, target: object) -> str:
        if name == "model":
            raise self._fault("aliases.model", "to set the default model, put this line above every [heading]")
        if not re.fullmatch(r"\w[\w.+-]*", name):
            raise self._fault(f'aliases."{name}"', "an alias is made of letters, digits and . _ - +")
        if same := self.alias(name):
            raise self._fault(f"aliases.{name}", f"it differs from {same} only in case")
        return self._model(f"aliases.{name}", target)

    def _flags(self, table: str, value: object) -> Flags:
        words: Flags = {}
        for key, setting in self._table(table, value).items():
            if (name := key.replace("_", "-")) in words:
                raise self._fault(f"{table}.{key}", f"{name} is set twice")
            repeats = setting if name == "lora" and isinstance(setting, list) else [setting]
            words[name] = [word for one in repeats if (word := self._flag(f"{table}.{key}", name, one))]
        return words

    def _flag(self, key: str, name: str, value: object) -> str | None:
        from argparse import ArgumentError

        from tokend.daemon.flags import option

        if isinstance(value, dict):
            raise self._fault(key, "expected a flag's value, got a table; put a name that has dots in quotes")
        if name in _NOT_SETTINGS:
            advice = "put this line above every [heading]" if name == "model" else "give it to `tokend serve` itself"
            raise self._fault(key, f"it cannot be set here; {advice}")
        if name == "draft-model":
            value = self._model(key, value)
        if name in ("lora", "mmproj") and isinstance(value, str) and value:
            value = os.path.join(os.path.dirname(self.path), os.path.expanduser(value))
        if isinstance(value, list):
            value = ",".join(map(str, value))
        word = f"--{name}" if isinstance(value, bool) else option(name, value)
        try:
            parsed, unknown = self._serve.parse_known_args([word])
            device_names(parsed.device)
        except BadRequest as error:
            raise self._fault(key, error.message.removeprefix("--device: ")) from None
        except ArgumentError as error:
            cause = "expected a value, not true or false" if isinstance(value, bool) else error.message
            raise self._fault(key, "expected true or false" if "ignored explicit" in cause else cause) from None
        if unknown or not re.fullmatch("[a-z-]+", name):
            raise self._fault(key, "there is no such flag; `tokend serve --help` lists them")
        return None if value is False else word

    @cached_property
    def _serve(self) -> argparse.ArgumentParser:
        from tokend.daemon.flags import Parser, add_serve_flags

        parser = Parser(prog="tokend serve", add_help=False, allow_abbrev=False, exit_on_error=False)
        add_serve_flags(parser)
        return parser
