"""Tab in the real shells, and the examples in `--help`."""

import argparse
import shlex

import pytest
from programs import require
from terminal import Shell

from tokend.daemon import cli

SHELLS = {
    "bash": (["--norc"], 'eval "$(tokend completion bash)"'),
    "zsh": (["-f"], 'autoload compinit; compinit -uD; eval "$(tokend completion zsh)"'),
    "fish": (["--no-config", "--private"], "tokend completion fish | source"),
}
COMPLETIONS = {
    "insp\t": "inspect",
    "serve --draft-m\tOnl\t": "serve --draft-model Only:Q4_0",
    "ask -m one/Sm\t": "ask -m one/Smol",
    "ask -m Only:Q\t--threa\t": "ask -m Only:Q4_0 --threads",
    "ask --model own.g\t": "ask --model own.gguf",
    "ask --schema own.g\t": "ask --schema own.gguf",
    "rm Smol qui\t": "rm Smol quick",
}


@pytest.mark.parametrize("name", SHELLS)
def test_commands_flags_models_and_files_are_completed(tmp_path, name):
    options, set_up = SHELLS[name]
    files = ["cache/models/one--Smol/Smol-Q8_0.gguf", "cache/models/a--Only/Only-Q4_0.gguf", "own.gguf"]
    for file in (tmp_path / file for file in [*files, "config/tokend/config.toml"]):
        file.parent.mkdir(parents=True, exist_ok=True)
        file.write_text("aliases.quick = 'Smol'")
    shell = Shell(tmp_path, XDG_CONFIG_HOME=str(tmp_path / "config"), XDG_DATA_HOME=str(tmp_path / "data"))
    # Empty, since fish would otherwise start a process that reads every manual page.
    (tmp_path / "data/fish/generated_completions").mkdir(parents=True)
    with shell.terminal(require(name), *options, "-i") as terminal:
        terminal.type(f"{set_up}; echo set' 'up\r")
        terminal.expect("set up")
        for number, (typed, completed) in enumerate(COMPLETIONS.items()):
            terminal.until(lambda: terminal.is_raw)
            terminal.type(f"tokend {typed}\x01echo {number}' 'is \r")  # Ctrl-A, so that the line is printed and not run
            terminal.until(lambda line=f"{number} is tokend {completed}": line in terminal.lines)


def commands():
    parser = cli._parser()
    [subparsers] = [action for action in parser._actions if isinstance(action, argparse._SubParsersAction)]
    return {"": parser, **subparsers.choices}


@pytest.mark.parametrize("name", commands())
def test_each_help_has_examples_that_parse(name):
    _, _, examples = commands()[name].format_help().partition("\nexamples:\n")
    calls = []
    for line in examples.replace('"$(', "").replace(')"', "").splitlines():
        words = [*shlex.split(line, comments=True), "|"]
        for start in (index + 1 for index, word in enumerate(words) if word == "tokend"):
            end = next(index for index in range(start, len(words)) if words[index] in ("|", "<", ">", "&", "&&"))
            calls.append(words[start:end])
    assert any(call[0] == name or not name for call in calls)
    for call in calls:
        if "--help" not in call:
            assert cli._parser().parse_args(call).run
