"""`tokend completion`: shtab writes the script from the parsers, whose metavars say what each value is."""

import argparse
from typing import Any

import shtab

_NAMES = "tokend models --names 2>/dev/null"
_MODELS = {
    "bash": "_tokend_models",
    "zsh": "_tokend_models",
    "fish": f"({_NAMES}; __fish_complete_path (commandline -ct))",
}
_PREAMBLES = {
    "bash": f"""
_tokend_models() {{
  local name
  {_NAMES} | while IFS= read -r name; do [[ $name != "$1"* ]] || printf '%s\\n' "$name"; done
}}""",
    "zsh": f"""
_tokend_models() {{
  local -a names=(${{(f)"$({_NAMES})"}})
  compadd -a names || _files
}}""",
}
# bash ends a word at a colon, which would cut `name:QUANT` into three arguments.
_BASH_COLONS = """
_tokend() {
  local words=() word previous=
  for word in "${COMP_WORDS[@]:0:COMP_CWORD+1}"; do
    if [[ $word = : || $previous = : ]]; then words[${#words[@]}-1]+=$word; else words+=("$word"); fi
    previous=$word
  done
  local COMP_WORDS=("${words[@]}") COMP_CWORD=$((${#words[@]} - 1))
  _shtab_tokend
  word=${words[COMP_CWORD]}
  [[ $word != *:* ]] || COMPREPLY=("${COMPREPLY[@]#"${word%:*}:"}")
}
complete -o bashdefault -o default -F _tokend tokend
"""
_BY_METAVAR: dict[object, Any] = {
    **dict.fromkeys(["FILE", "FILE[:SCALE]", "JSON|FILE", "SOCKET", "PATH"], shtab.FILE),
    **dict.fromkeys(["DIR", "SOURCE"], shtab.DIRECTORY),
    "M": _MODELS,
}


def script(parser: argparse.ArgumentParser, shell: str) -> str:
    _mark(parser)
    text: str = shtab.complete(parser, shell, preamble=_PREAMBLES.get(shell, ""))
    if shell == "zsh":
        text = text.replace('"(*)::', '"*:')  # as shtab writes it, only the first of several names is completed
    return text + (_BASH_COLONS if shell == "bash" else "\n")


def _mark(parser: argparse.ArgumentParser) -> None:
    for action in parser._actions:
        if isinstance(action, argparse._SubParsersAction):
            for command in action.choices.values():
                command.description = None  # so that the short help is shown
                _mark(command)
        elif action.metavar in _BY_METAVAR:
            action.complete = _BY_METAVAR[action.metavar]  # type: ignore[attr-defined]
        elif not (action.option_strings or action.choices):
            # With no action at all for a free word, zsh would not complete the flags either.
            action.complete = {"zsh": "()"}  # type: ignore[attr-defined]
