"""Names, defaults and the configuration file. No model is loaded, so the files are empty."""

import json
import os
import subprocess

import pytest
from wire import PATIENCE, TOKEND

from tokend.daemon.selection import Selection, available_models, find_available, full_name
from tokend.daemon.settings import MAX_BYTES, Settings
from tokend.kernels.errors import BadRequest, NotFound, TokendError
from tokend.models.default import DEFAULT_MODEL
from tokend.models.stored import locate

SAMPLE = """\
# Für alle
model = "small"

[aliases]
small = "one/Smol"
work = "~/Modèles/my model.gguf"
near = "near.gguf"

[flags]
threads = 4
idle_exit = 1800.0
no-peer-copy = true

[models.small]
cache-bytes = "1.5G"
no-peer-copy = false

[models."two/granite-4.0"]
device = ["cuda:0", "cpu"]
split = [3, 1]
"""


@pytest.fixture(autouse=True)
def configure(tmp_path, monkeypatch):
    for variable, name in [("TOKEND_CACHE", "cache"), ("XDG_CONFIG_HOME", "config"), ("HOME", "")]:
        monkeypatch.setenv(variable, str(tmp_path / name))
    monkeypatch.chdir(tmp_path)
    for name in ["one--Smol/Smol-Q8_0", "one--Smol/Smol-F16", "one--Twin/Twin-Q8_0", "two--Twin/Twin-Q8_0"]:
        touch(tmp_path / f"cache/models/{name}.gguf")
    for name in ["two--Only/Only-Q4_0", "two--Pair/Pair-Q4_0", "two--Pair/Pair-F16"]:
        touch(tmp_path / f"cache/models/{name}.gguf")
    touch(tmp_path / "cache/models/three--Smol/lock")  # what a mistyped name once left

    def write(text):
        touch(tmp_path / "config/tokend/config.toml").write_bytes(text if isinstance(text, bytes) else text.encode())

    return write


def touch(path):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.touch()
    return path


def flags(name):
    return Selection(name).flags(locate(full_name(name)))


@pytest.mark.parametrize(
    ("typed", "meant"),
    [
        ("Smol", "one/Smol"),
        ("smol:f16", "one/Smol:F16"),
        ("Smol:Q8_0", "one/Smol"),
        ("Smol:Q4_0", "one/Smol:Q4_0"),
        ("ONE/smol", "one/Smol"),
        ("Only", "two/Only:Q4_0"),
        ("two/Only", "two/Only"),
        ("new/Smol", "new/Smol"),
    ],
)
def test_a_name_is_completed_from_the_models_that_are_here(typed, meant):
    assert full_name(typed) == meant


def test_a_name_is_never_guessed():
    with pytest.raises(BadRequest, match="one/Twin, two/Twin"):
        full_name("Twin")
    with pytest.raises(BadRequest, match="two/Pair:F16, two/Pair:Q4_0"):
        full_name("Pair")
    for name in ("Smo", "", "./Smol"):
        with pytest.raises(NotFound, match="`tokend models`"):
            full_name(name)


def test_an_alias_comes_before_a_path_and_a_path_before_a_short_name(configure, tmp_path):
    configure('aliases = {code = "small", small = "Smol:F16", only = "only:Q4_0"}')
    touch(tmp_path / "code"), touch(tmp_path / "Twin")
    assert [full_name(name) for name in ("CODE", "code:Q4_0", "only")] == [
        "one/Smol:F16",
        "one/Smol:Q4_0",
        "two/Only:Q4_0",
    ]
    assert [full_name(name) for name in ("./code", "Twin")] == [str(tmp_path / "code"), str(tmp_path / "Twin")]


def test_a_path_means_what_it_does_to_the_system(tmp_path):
    (tmp_path / "link").symlink_to(touch(tmp_path / "far/in/file").parent)
    (tmp_path / "far/m.gguf").symlink_to(tmp_path / "far/in/file")
    assert full_name("link/../m.gguf") == str(tmp_path / "far/m.gguf")


def test_the_default_is_the_variables_then_the_files_then_the_callers(configure, monkeypatch):
    monkeypatch.setenv("TOKEND_MODEL", "")
    assert (full_name(None), full_name(None, "own/default")) == (DEFAULT_MODEL, "own/default")
    configure(SAMPLE)
    assert full_name(None, "own/default") == "one/Smol"
    monkeypatch.setenv("TOKEND_MODEL", "Only")
    assert (full_name(None), full_name("small")) == ("two/Only:Q4_0", "one/Smol")


def test_a_name_that_was_not_typed_is_traced_to_its_setting(configure, monkeypatch):
    configure('model = "gone"\naliases.lost = "lost.gguf"')
    with pytest.raises(NotFound, match=r"config\.toml: model: There is no model at gone"):
        full_name(None)
    with pytest.raises(NotFound, match=r"config\.toml: aliases\.lost: .*/config/tokend/lost\.gguf"):
        full_name("lost")
    monkeypatch.setenv("TOKEND_MODEL", "Twin")
    with pytest.raises(BadRequest, match="TOKEND_MODEL: Twin could be"):
        full_name(None)


@pytest.mark.parametrize(
    "saved",
    [
        SAMPLE.encode(),
        SAMPLE.encode("utf-8-sig"),
        SAMPLE.replace("\n", "\r\n").encode("utf-8-sig"),
        SAMPLE.replace(" = ", "\t=\t").replace("\n", "  \n").rstrip().encode(),
    ],
    ids=["plain", "bom", "windows", "spaces"],
)
def test_the_file_reads_the_same_however_it_was_saved(configure, tmp_path, saved):
    configure(saved)
    assert Settings().aliases == {
        "small": "one/Smol",
        "work": f"{tmp_path}/Modèles/my model.gguf",
        "near": f"{tmp_path}/config/tokend/near.gguf",
    }
    common = ["--threads=4", "--idle-exit=1800"]
    assert flags(None) == [*common, "--cache-bytes=1.5G"]
    assert flags("two/granite-4.0") == [*common, "--no-peer-copy", "--device=cuda:0,cpu", "--split=3,1"]


def test_a_models_flags_hold_under_each_of_its_names(configure, tmp_path):
    configure("""
        aliases = {long = "one/Smol"}
        models.long = {ctx = 9}
        models.smol = {ctx = 1, threads = 1}
        models."one/Smol:Q8_0" = {threads = 2}
        models."~/own.gguf" = {ctx = 3}
        models.Twin = {ctx = 4}
    """)
    (tmp_path / "link.gguf").symlink_to(touch(tmp_path / "own.gguf"))
    assert flags("one/Smol") == flags(locate("one/Smol")) == ["--ctx=1", "--threads=2"]
    assert flags("long") == ["--ctx=9", "--threads=2"]
    assert flags("Smol:F16") == flags(locate("one/Smol:F16")) == ["--ctx=1", "--threads=1"]
    assert (flags("link.gguf"), flags("two/Twin"), flags("Only")) == (["--ctx=3"], ["--ctx=4"], [])


@pytest.mark.parametrize(
    ("text", "fault"),
    [
        ("modle = 'a/b'", "modle: the file takes `model`"),
        ("model = 3", "model: expected a model's name"),
        ("model = ''", "model: expected a model's name"),
        ("model = a/b", r"not valid TOML.*line 1"),
        ("model = 'a/b'\r[flags]\r", r"not valid TOML.*line 1"),
        ("aliases = 3", "aliases: expected a table"),
        ("[aliases]\nmodel = 'a/b'", r"aliases\.model: .*above every \[heading\]"),
        ("[aliases]\nqwen2.5 = 'a/b'", r"aliases\.qwen2: .*dots in quotes"),
        ("[aliases]\n'a/b' = 'a/c'", "a/b.: an alias is made of"),
        ("[aliases]\na = 'a/b'\nA = 'a/c'", r"aliases\.A: .*only in case"),
        ("[flags]\nmodel = 'a/b'", r"flags\.model: .*above every \[heading\]"),
        ("[flags]\nlisten = 'x'", r"flags\.listen: it cannot be set here"),
        ("[flags]\nthread = 2", r"flags\.thread: there is no such flag"),
        ("[flags]\nthreads = '2,5'", r"flags\.threads: expected a whole number.*2,5"),
        ("[flags]\nthreads = false", r"flags\.threads: expected a value"),
        ("[flags]\nno-peer-copy = 'no'", "no-peer-copy: expected true or false"),
        ("[flags]\ndevice = 'gpu'", r"flags\.device: 'gpu' is not a device"),
        ("[flags]\nidle-exit = 1\nidle_exit = 2", "idle-exit is set twice"),
        ("[models.granite-4.0-350m]\nctx = 1", r"granite-4.*dots in quotes"),
        ("[models]\nctx = 1", 'models."ctx": expected a table'),
        ("[models.other]\ncache-bytes = 'lots'", r'models\."other"\.cache-bytes: expected a size'),
        ("model = 'a/b'".encode("utf-16"), "line 1 is not UTF-8"),
        ("\n# für".encode("cp1252"), "line 2 is not UTF-8"),
        pytest.param("#" * (MAX_BYTES + 1), "over 1 MiB", id="long"),
        pytest.param("model = " + "[" * 5000, "not valid TOML", id="deep"),
    ],
)
def test_a_fault_names_the_file_the_key_and_the_cause(configure, text, fault):
    configure(text)
    with pytest.raises(TokendError, match=rf"/config/tokend/config\.toml.*{fault}"):
        full_name("Smol")


def test_a_strangers_name_finds_only_what_is_listed(configure, tmp_path):
    configure(SAMPLE.replace('"small"', '"~/default.gguf"', 1))
    near, default, private = map(
        touch, (tmp_path / name for name in ("config/tokend/near.gguf", "default.gguf", "p.gguf"))
    )
    listed = {model.name: model.path for model in available_models()}
    assert [*listed][-3:] == ["small", "near", "default"] and listed["near"] == str(near) and len(listed) == 10
    assert all(find_available(name).path == path for name, path in listed.items())
    assert find_available(None).path == str(default)
    assert [find_available(name).name for name in ("smol:f16", "one/Smol:Q8_0", "NEAR")] == [
        "one/Smol:F16",
        "one/Smol",
        "near",
    ]
    for name in (str(private), "p.gguf", "~/p.gguf", listed["one/Smol"], "work", "Smol:Q4_0", "new/model", "\0", ""):
        with pytest.raises(NotFound, match="not on this machine"):
            find_available(name)


def test_serve_takes_the_default_and_its_flags_under_its_own(configure, tiny_model):
    configure(f"model = 'tiny'\naliases.tiny = '{tiny_model()}'\nmodels.tiny = {{ctx = 64, idle-exit = 1}}")

    def first_event(*words):
        return json.loads(
            subprocess.run([*TOKEND, "serve", *words], input=b"", capture_output=True, timeout=PATIENCE).stdout
        )

    assert [first_event(*words)["model"]["context"] for words in ([], ["-m", "tiny", "--ctx=96"])] == [64, 96]
    configure("[flags]\nctx = 0")
    assert f"{os.environ['XDG_CONFIG_HOME']}/tokend/config.toml: flags.ctx" in first_event()["message"]


def test_adapters_are_found_from_the_files_own_folder(configure, tmp_path):
    configure('flags.lora = "all.gguf"\n[models.Smol]\nlora = ["a,b.gguf:0.5", "~/c.gguf"]')
    assert flags("Only") == [f"--lora={tmp_path}/config/tokend/all.gguf"]
    assert flags("Smol") == [f"--lora={tmp_path}/config/tokend/a,b.gguf:0.5", f"--lora={tmp_path}/c.gguf"]
    configure('flags.lora = "all.gguf:inf"')
    with pytest.raises(BadRequest, match=r"flags\.lora: expected a scale"):
        Settings()
