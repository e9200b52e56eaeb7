"""What types alone cannot say about a command: which fields go together."""

from collections.abc import Sequence

from tokend.daemon.protocol import commands
from tokend.kernels.errors import BadRequest

INPUTS = ("text", "tokens", "messages", "infill")
CONSTRAINTS = ("json_schema", "regex", "grammar", "choices")
PLACES = ("name", "path")


def check_combination(command: commands.Command) -> None:
    if isinstance(command, commands.WithInput):
        _check_input(command)
    if isinstance(command, commands.SamplingCommand):
        _check_sampling(command)
    if isinstance(command, commands.Snapshot | commands.Restore):
        _exactly_one(command, PLACES)
        if command.path is not None and "\0" in command.path:
            raise BadRequest("`path` holds a NUL character, which no file's name can; remove it")
    if isinstance(command, commands.Snapshot):
        _needs(command, "ttl_s", ["name"])
    if isinstance(command, commands.Drop):
        _at_most_one(command, ("session", "name"))


def forces_call(command: commands.SamplingCommand) -> bool:
    return command.tool_choice not in ("auto", "none")


def allows_several_calls(command: commands.SamplingCommand) -> bool:
    return command.parallel_tool_calls and not isinstance(command.tool_choice, commands.NamedToolChoice)


def listing(names: Sequence[str], conjunction: str) -> str:
    *most, last = (f"`{name}`" for name in names)
    return f"{', '.join(most)} {conjunction} {last}" if most else last


def _check_input(command: commands.WithInput) -> None:
    _exactly_one(command, INPUTS)
    _needs(command, "tools", ["messages"])
    _needs(command, "template_args", ["messages"])
    if command.special and command.text is None:
        raise BadRequest("`special` applies only to `text`; leave it out")
    if command.append and command.infill is not None:
        raise BadRequest("`infill` lays out a whole context, so it cannot be appended; leave out `append`")


def _check_sampling(command: commands.SamplingCommand) -> None:
    _at_most_one(command, CONSTRAINTS)
    _needs(command, "constraint_from", CONSTRAINTS)
    if forces_call(command) and (constraints := _given(command, CONSTRAINTS)):
        raise BadRequest(f"`tool_choice` asks for a call, and `{constraints[0]}` for another answer; give only one")
    if command.seed is not None and command.seed >= 2**64:
        raise BadRequest("`seed` must be below 2^64")


def _given(command: commands.BaseCommand, names: Sequence[str]) -> list[str]:
    return [name for name in names if getattr(command, name) is not None]


def _at_most_one(command: commands.BaseCommand, names: Sequence[str]) -> None:
    if len(given := _given(command, names)) > 1:
        raise BadRequest(f"{listing(given, 'and')} cannot be used together; give only one")


def _exactly_one(command: commands.BaseCommand, names: Sequence[str]) -> None:
    _at_most_one(command, names)
    if not _given(command, names):
        raise BadRequest(f"`{command.__struct_config__.tag}` needs one of {listing(names, 'or')}")


def _needs(command: commands.BaseCommand, name: str, others: Sequence[str]) -> None:
    if getattr(command, name) is not None and not _given(command, others):
        raise BadRequest(f"`{name}` applies only with {listing(others, 'or')}; leave it out")
