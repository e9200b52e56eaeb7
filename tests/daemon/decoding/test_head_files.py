"""Finding, loading and refusing prediction heads, and running them on every device."""

import shutil

import numpy as np
import pytest
from decoding_driver import noise
from engine_rig import Rig, generate
from fake_hub import serving_hub
from forward import relative_errors
from msgspec.structs import replace
from tiny_heads import write_assistant, write_with_head
from tiny_models import write_tiny_model
from wire import Daemon, pipe

from tokend.daemon.decoding.speculation.head_state import Reader, Slots
from tokend.kernels.backend import Lane
from tokend.kernels.devices import open_backend
from tokend.kernels.errors import BadModel, ModelMismatch, Unsupported
from tokend.kernels.state import PageTables
from tokend.models.companions import heads_beside
from tokend.models.gguf_file import open_gguf
from tokend.models.heads.load import load_head
from tokend.models.load import load_model

HOT = {"tokens": noise(20), "temperature": 50.0, "seed": 3, "max_tokens": 40, "ignore_eos": True}


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    """By family: a model, and the file that holds its head."""
    folder = tmp_path_factory.mktemp("heads")
    gemma = write_tiny_model(folder / "gemma4.gguf", "gemma4-moe"), write_assistant(folder / "a.gguf", "gemma4-moe")
    whole = {name: write_with_head(folder / f"{name}.gguf", name) for name in ("qwen35", "deepseek2")}
    return {"gemma4": gemma} | {name: (path, path) for name, path in whole.items()}


def features(rig):
    return set(rig.service.ready.features) & {"prediction_head", "draft_model"}


def head_logits(path, head_path, device):
    """Of the first two steps of a draft."""
    model = load_model(open_gguf(path))
    backend = open_backend(model.graph, device, threads=1)
    head = load_head(model.file if head_path == path else open_gguf(head_path), model)
    beside = backend.beside(head.graph)
    backend.state.reserve(1 << 22)
    context, pages = np.array(noise(35), np.int32), PageTables([0, 1], [0, 1])
    hidden = backend.start([Lane(context[:-1].tolist(), 0, pages, range(34))]).run().hidden
    state = Reader(context, lambda: pages) if head.graph.borrowed else Slots(beside.state, 275).take(context, 0, 34)
    state.take(0, hidden)
    tokens, given, rows = state.backlog().tolist(), head.trunk.normalized(np.stack(state.waiting)), []
    for position in 35 - len(tokens), 35:
        result = beside.start([state.lane(position, tokens, given, True)]).run()
        rows.append(result.logits.read(0))
        tokens, given = [7], result.hidden[:, : head.trunk.width].copy()
    return np.stack(rows), backend, beside, head


@pytest.mark.parametrize("family", ["qwen35", "deepseek2", "gemma4"])
def test_a_head_gives_the_same_logits_on_every_device(files, family):
    expected, *_ = head_logits(*files[family], "reference")
    found, backend, beside, head = head_logits(*files[family], "cpu")
    assert relative_errors(found, expected).max() < 0.02
    for weight in head.trunk.embedding, head.trunk.output.weight:
        assert beside.weights.matrix(weight, None).data == backend.weights.matrix(weight, None).data
    if family != "gemma4":
        assert np.array_equal(head_logits(*files[family], "cpu,cpu")[0], found)
    if family != "deepseek2":
        found, backend, beside, head = head_logits(*files[family], "cuda")
        assert relative_errors(found, expected).max() < 0.04
        assert {(head.trunk.embedding,), (head.trunk.output.weight,)}.isdisjoint(beside._parameters._words)


def test_a_daemon_drafts_with_its_files_head_and_changes_no_token(files):
    with Daemon(files["qwen35"][0], "--drafts", "head") as daemon:
        assert "prediction_head" in daemon.ready["features"]
        plain, drafted = (daemon.call("generate", speculate=speculate, **HOT) for speculate in (False, True))
    assert drafted["tokens"] == plain["tokens"] and drafted["accepted"] >= 12 and plain["drafted"] == 0


def test_an_assistant_is_not_at_hand_under_a_split_that_parts_its_keys(files):
    path, assistant = files["gemma4"]
    run, [error] = pipe(path, [], "--draft-model", assistant, "--device", "cpu,cpu", "--split", "1,1")
    assert (run.returncode, error["code"]) == (2, "unsupported") and "different devices" in error["message"]


@pytest.mark.parametrize(
    "spec, name, beside",
    [
        ("a/b", "m-assistant.Q8_0.gguf", []),
        ("a/b:f16", "mtp-m-F16.gguf", ["mtp-m-Q8_0.gguf"]),
        ("a/b:mtp", "MTP/m-Q8_0.gguf", ["m-Q8_0.gguf"]),
    ],
)
def test_an_assistant_is_fetched_once_by_its_repositorys_name(files, tmp_path, monkeypatch, spec, name, beside):
    path, assistant = files["gemma4"]
    with serving_hub(tmp_path) as hub:
        (hub.root / "a/b/MTP").mkdir(parents=True)
        for each in name, *beside:
            shutil.copy(assistant if each == name else path, hub.root / "a/b" / each)
        for variable, value in (hub.variables | {"TOKEND_CACHE": str(tmp_path / "cache")}).items():
            monkeypatch.setenv(variable, value)
        first, [plain] = pipe(path, [{"op": "generate", "speculate": False, **HOT}], "--draft-model", spec)
        assert first.returncode == 0 and hub.fetched == {name}
    _, [drafted] = pipe(path, [{"op": "generate", **HOT}], "--draft-model", spec, "--drafts", "head")
    assert drafted["tokens"] == plain["tokens"] and drafted["accepted"] >= 12


def test_a_whole_model_that_is_named_for_its_head_is_still_a_draft_model(files, tmp_path, monkeypatch):
    path, _ = files["qwen35"]
    with serving_hub(tmp_path) as hub:
        (hub.root / "a/b").mkdir(parents=True)
        shutil.copy(path, hub.root / "a/b/m-MTP-Q8_0.gguf")
        for variable, value in (hub.variables | {"TOKEND_CACHE": str(tmp_path / "cache")}).items():
            monkeypatch.setenv(variable, value)
        with Daemon(path, "--draft-model", "a/b", "--drafts", "model") as daemon:
            assert {"prediction_head", "draft_model"} & set(daemon.ready["features"]) == {"draft_model"}


def test_a_head_that_is_left_out_is_not_loaded(files):
    assert features(Rig(files["qwen35"][0], drafts=["context"])) == set()


@pytest.mark.parametrize("drafts", [None, ["head"], ["model"]])
def test_a_head_in_a_file_of_its_own_may_be_given_as_the_draft_model(tiny_model, tmp_path, drafts):
    head = write_with_head(tmp_path / "h.gguf", "qwen35", alone=True)
    rig = Rig(tiny_model("qwen35"), draft_model=str(head), drafts=drafts)
    assert features(rig) == {"prediction_head", "draft_model"}
    assert rig.call(replace(generate(noise(9), 20), temperature=50.0)).accepted


@pytest.mark.parametrize("family, name", [("gemma4", "m-it-assistant-F16.gguf"), ("qwen35", "MTP/m-it-Q8_0.gguf")])
def test_a_head_beside_the_model_is_found(tiny_model, tmp_path, family, name):
    (tmp_path / "MTP").mkdir()
    path = shutil.copy(tiny_model(family), tmp_path / "m-it-Q4_K_M.gguf")
    assert features(Rig(path)) == set()
    write_assistant(tmp_path / name) if family == "gemma4" else write_with_head(tmp_path / name, family, alone=True)
    assert features(Rig(path)) == {"prediction_head"}


def test_only_files_named_for_the_model_are_looked_at(tmp_path):
    own = ["gemma-4-E2B-it-assistant.Q4_K_M.gguf", "mtp-gemma-4-E2B-it-BF16.gguf", "mtp-gemma-4-e2b-it.gguf"]
    others = ["mtp-gemma-4-E4B-it.gguf", "gemma-4-E2B-it-Q8_0.gguf", "mmproj-F16.gguf", "mtp-gemma-4-E2B-it.txt"]
    for name in own + others:
        (tmp_path / name).touch()
    assert heads_beside(str(tmp_path / "gemma-4-E2B-it-UD-Q4_K_XL.gguf")) == [str(tmp_path / name) for name in own]


@pytest.mark.parametrize(
    "changes, cause",
    [
        ({"nextn.hnorm.weight": None}, "blk.4.nextn.hnorm.weight is missing"),
        ({"nextn.eh_proj.weight": np.ones((64, 64))}, "64 columns, where 128"),
        ({"attn_k.weight": np.ones((8, 64))}, "8 rows"),
    ],
)
def test_a_malformed_head_is_refused_only_if_it_is_named(tmp_path, caplog, changes, cause):
    path = write_with_head(tmp_path / "m.gguf", "qwen35", changes=changes)
    rig = Rig(path)
    assert features(rig) == set() and len(rig.call(generate(noise(5), 4)).tokens) == 4
    [line] = caplog.messages
    assert cause in line and "without a prediction head" in line and "\n" not in line
    with pytest.raises(BadModel, match=f"prediction head in {path}.*{cause}"):
        Rig(path, drafts=["context", "head"])


def test_a_damaged_file_beside_the_model_does_not_stop_it(tiny_model, tmp_path, caplog):
    (tmp_path / "mtp-m.gguf").write_bytes(b"GGUF")
    assert features(Rig(shutil.copy(tiny_model("gemma4"), tmp_path / "m.gguf"))) == set()
    assert "mtp-m.gguf" in caplog.text


def test_a_head_whose_logits_are_not_finite_drafts_nothing(tmp_path):
    path = write_with_head(tmp_path / "m.gguf", "qwen35", changes={"nextn.enorm.weight": np.full(64, np.nan)})
    done = Rig(path, drafts=["head"]).call(generate(noise(5), 12))
    assert (len(done.tokens), done.drafted) == (12, 0)


@pytest.mark.parametrize(
    "family, sizes, head, error, cause",
    [
        ("llama", {}, "assistant", ModelMismatch, "the model is llama"),
        ("gemma4", {"width": 96}, "assistant", ModelMismatch, "64 columns"),
        ("gemma4", {"vocab": 320}, "assistant", ModelMismatch, "275 tokens"),
        ("gemma4", {}, "qwen35", ModelMismatch, "not the head of a gemma4"),
        ("qwen35", {"layers": 8}, "qwen35", ModelMismatch, "of 8 layers"),
        ("qwen35", {"width": 96}, "qwen35", ModelMismatch, "64 columns"),
        ("qwen35", {}, None, Unsupported, "no prediction head"),
    ],
)
def test_another_models_head_is_refused(tiny_model, tmp_path, family, sizes, head, error, cause):
    path = tmp_path / "h.gguf"
    if head:
        write_assistant(path) if head == "assistant" else write_with_head(path, head, alone=True)
    with pytest.raises(error, match=cause):
        Rig(tiny_model(family, **sizes), drafts=["head"], draft_model=head and str(path))
