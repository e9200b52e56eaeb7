import contextlib
import tempfile

import pytest
from lsp_rig import INLINE, Editor, StandIn


@pytest.fixture
def staged():
    """`editor, daemon = staged()`: a server between the two, which computes nothing ahead unless `warm` is set."""
    with tempfile.TemporaryDirectory() as folder, contextlib.ExitStack() as editors:  # a socket's path must be short

        def start(capabilities=INLINE, model=None, name="test", **settings):
            daemon = StandIn(tempfile.mkdtemp(dir=folder) + "/socket", **model or {})
            editor = Editor(*daemon.flags, capabilities=capabilities, settings={"warm": False, **settings}, name=name)
            return editors.enter_context(editor), daemon

        yield start
