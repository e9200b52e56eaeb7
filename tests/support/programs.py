"""Outside programs that some tests need."""

import os
import shutil

import pytest


def require(name):
    """The program's path. Without it the test is skipped, except in CI, which must run everything."""
    path = shutil.which(name)
    if path is None:
        _do_without(name)
    return path


def require_file(path, package):
    if not os.path.exists(path):
        _do_without(package)


def _do_without(name):
    (pytest.fail if os.environ.get("CI") == "true" else pytest.skip)(f"{name} is not installed")
