"""The options that a command passes on to the background daemon."""

import argparse


def daemon_options(arguments: argparse.Namespace) -> list[str]:
    return [
        f"--{name.replace('_', '-')}={value}"
        for name in ("device", "threads", "ctx", "idle_exit")
        if (value := getattr(arguments, name)) is not None
    ]
