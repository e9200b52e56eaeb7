import asyncio
import os
import signal
import socket
import subprocess
import sys

import pytest
import pytest_asyncio
from fake_hub import serving_hub
from wire import PATIENCE, pipe

from tokend.daemon import AsyncClient, Client, Disconnected, background
from tokend.daemon.protocol.commands import Decode, Generate, Prefill, Restore, Snapshot, Stats, Tokenize
from tokend.daemon.protocol.events import Progress
from tokend.kernels.errors import BadModel, BadRequest, NotFound

pytestmark = pytest.mark.asyncio(loop_scope="module")

OPTIONS = ["--device", "cpu", "--threads", "1"]
CONTEXT = 1 << 17
ENDLESS = Generate(text="a", max_tokens=CONTEXT, ignore_eos=True, speculate=False)


@pytest.fixture(scope="module")
def model(tiny_model):
    return tiny_model("llama", context=CONTEXT)


@pytest_asyncio.fixture(scope="module", loop_scope="module")
async def client(model):
    async with await AsyncClient.spawn(model, OPTIONS) as running:
        yield running


async def test_tasks_stream_what_the_pipe_gives(client, model):
    fields = [
        {"text": f"{n} " * 20, "max_tokens": 8, "temperature": 1, "seed": n, "ignore_eos": True} for n in range(20)
    ]
    _, expected = pipe(model, [{"op": "generate", "session": "one", **each} for each in fields])

    async def stream(each):
        reply = client.submit(Generate(**each))
        tokens = [token.token async for token in reply]
        assert tokens == (await reply).tokens and not await reply.cancel()
        return tokens

    assert await asyncio.gather(*map(stream, fields)) == [done["tokens"] for done in expected]


async def test_progress_is_among_the_events(client):
    reply = client.submit(Prefill(session="long", tokens=[7, 8, 9] * 200, progress=True))
    events = [event async for event in reply.events()]
    assert events and all(isinstance(event, Progress) and event.total == 600 for event in events)


async def test_a_long_line_arrives_whole(client):
    assert len((await client.call(Tokenize(text="ab " * 100_000))).tokens) > 100_000


async def test_a_command_that_fails_or_cannot_be_sent_fails_alone(client):
    with pytest.raises(NotFound, match="nope"):
        await client.call(Restore(name="nope"))
    with pytest.raises(BadRequest, match="temperature"):
        [token async for token in client.submit(Decode(temperature=-1))]
    with pytest.raises(UnicodeEncodeError):
        client.submit(Tokenize(text="\ud800"))
    assert (await client.call(Tokenize(text="ab"))).tokens[-2:] == [97, 98]


async def wait_for_result(reply):
    await reply


async def iterate(reply):
    async for _ in reply:
        pass


@pytest.mark.parametrize("wait", [wait_for_result, iterate])
async def test_cancelling_a_task_that_waits_cancels_the_command(client, wait):
    reply = client.submit(ENDLESS)
    with pytest.raises(TimeoutError):
        await asyncio.wait_for(wait(reply), 0.05)
    assert (await reply).finish == "cancelled"


async def test_cancelling_a_task_cancels_what_it_submitted_and_nothing_else(client):
    started, others = asyncio.Future(), client.submit(ENDLESS)

    async def be_busy_elsewhere():
        async for _ in (reply := client.submit(ENDLESS)):
            started.set_result(reply)
            await asyncio.Future()

    task = asyncio.create_task(be_busy_elsewhere())
    reply = await started
    task.cancel()
    assert (await reply).finish == "cancelled"
    assert await others.cancel()


async def test_a_shield_lets_the_command_run_on_and_leaving_the_reply_does_not(client):
    async with client.submit(ENDLESS) as reply:
        with pytest.raises(TimeoutError):
            await asyncio.wait_for(asyncio.shield(reply), 0.05)
        stats = await client.call(Stats())
        assert stats.running + stats.queued == 1
    assert (await reply).finish == "cancelled"


async def test_closing_finishes_what_was_sent_and_ends_the_daemon(model, tmp_path):
    async with await AsyncClient.spawn(model, OPTIONS) as client:
        client.submit(Prefill(text="Hello"))
        saved = client.submit(Snapshot(path=str(tmp_path / "a.snap")))
    assert (await saved).bytes == (tmp_path / "a.snap").stat().st_size
    with pytest.raises(ProcessLookupError):
        os.kill(client.ready.pid, 0)
    with pytest.raises(Disconnected, match="closed"):
        await client.call(Stats())


async def test_a_cancelled_task_sends_one_cancel_for_each_command(client):
    tasks = [asyncio.create_task(client.call(ENDLESS)) for _ in range(100)]
    before = await client.call(Stats())
    for task in tasks:
        task.cancel()
    await asyncio.wait(tasks)
    assert (await client.call(Stats())).id <= before.id + 2 * len(tasks) + 1


async def test_a_command_that_closing_waits_for_can_be_cancelled(model):
    client = await AsyncClient.spawn(model, OPTIONS)
    reply, closing = client.submit(ENDLESS), asyncio.create_task(client.close())
    await asyncio.sleep(0)
    assert not client.connected and await reply.cancel() and (await reply).finish == "cancelled"
    await closing


async def test_a_daemon_that_dies_wakes_whoever_waits(model):
    async with await AsyncClient.spawn(model, OPTIONS) as client:
        reply = client.submit(ENDLESS)
        os.kill(client.ready.pid, signal.SIGKILL)
        with pytest.raises(Disconnected):
            await iterate(reply)
        assert not client.connected


async def test_a_start_up_error_is_raised(tmp_path):
    (tmp_path / "empty.gguf").touch()
    with pytest.raises(BadModel, match=r"empty\.gguf"):
        await AsyncClient.spawn(tmp_path / "empty.gguf", OPTIONS)
    with pytest.raises(Disconnected, match="--listen"):
        await AsyncClient.connect(tmp_path / "s")


async def test_events_from_a_later_daemon_are_ignored():
    ours, theirs = socket.socketpair()
    theirs.sendall(b'{"event":"loading"}\n{"event":"ready","protocol":1,"version":"9","features":[],"device":"cpu",')
    theirs.sendall(b'"pid":1,"model":{"name":"m","family":"f","vocab":9,"context":9}}\n')
    with theirs:
        async with await AsyncClient.open(ours) as client:
            reply = client.submit(Stats())
            theirs.sendall(b'{"event":"thought","id":1}\n{"event":"done","id":1,"text":"a","extra":[]}\n')
            assert (await reply).text == "a"


async def test_both_clients_attach_to_one_background_daemon_which_outlives_them(model, tmp_path, monkeypatch):
    for name in ("XDG_RUNTIME_DIR", "XDG_CONFIG_HOME", "TOKEND_CACHE"):
        monkeypatch.setenv(name, str(tmp_path))
    try:
        async with await AsyncClient.attach(model, OPTIONS) as first:
            before = await first.call(Prefill(session="shared", text="Hello"))
        with Client.attach(model) as second:
            after = second.call(Decode(session="shared", max_tokens=2, ignore_eos=True))
    finally:
        background.stop(None)
    assert second.ready.pid == first.ready.pid and after.position == before.position + 2


CANCELLED_STARTS = """
import asyncio, gc, os, sys, threading
from tokend.daemon import AsyncClient, background

async def main(model, *options):
    for start in AsyncClient.spawn, AsyncClient.attach:
        task = asyncio.create_task(start(model, options))
        await asyncio.sleep(0)
        task.cancel()
        await asyncio.wait([task])
    for client in await asyncio.gather(*(AsyncClient.attach(model, options) for _ in range(8))):
        await client.close()
    for thread in threading.enumerate():
        if thread.name.endswith("(run)"):  # the cancelled one's
            thread.join()

folder = os.getcwd()
try:
    asyncio.run(main(*sys.argv[1:]))
finally:
    background.stop(None)
gc.collect()
assert os.getcwd() == folder
"""

CANCELLED_DOWNLOAD = """
import asyncio, threading
from tokend.daemon import AsyncClient
from tokend.models.progress import observing

async def main():
    begun, loop = asyncio.Event(), asyncio.get_running_loop()
    with observing(lambda step: step.finished or loop.call_soon_threadsafe(begun.set)):
        task = asyncio.create_task(AsyncClient.attach("a/b"))
    await begun.wait()
    task.cancel()

asyncio.run(main())
print(flush=True)
for thread in threading.enumerate():
    if thread.name.endswith("(run)"):
        thread.join()
"""


@pytest.fixture
def environment(tmp_path):
    """The runtime folder's path is too long for a socket's address."""
    return os.environ | dict.fromkeys(
        ("XDG_RUNTIME_DIR", "XDG_CONFIG_HOME", "TOKEND_CACHE"), str(tmp_path / ("x" * 80))
    )


async def test_starts_that_are_cancelled_or_made_at_once_leak_nothing(model, environment):
    command = [sys.executable, "-P", "-W", "default::ResourceWarning", "-c", CANCELLED_STARTS, model, *OPTIONS]
    run = await asyncio.to_thread(subprocess.run, command, env=environment, capture_output=True, timeout=PATIENCE)
    assert (run.returncode, run.stderr) == (0, b"")


async def test_cancelling_attach_stops_its_download_and_does_not_wait_for_it(model, environment, tmp_path):
    with serving_hub(tmp_path) as hub:
        (hub.root / "a/b").mkdir(parents=True)
        (hub.root / "a/b/m.gguf").write_bytes(model.read_bytes())
        hub.held = "m.gguf"
        process = await asyncio.create_subprocess_exec(
            sys.executable, "-P", "-c", CANCELLED_DOWNLOAD, env=environment | hub.variables, stdout=subprocess.PIPE
        )
        async with asyncio.timeout(PATIENCE):
            await process.stdout.readline()
            hub.release.set()
            assert await process.wait() == 0
    assert not [*tmp_path.glob("hf/**/*.gguf"), *tmp_path.rglob("*.sock")]
