"""Images in a real engine. The oracle encodes each picture by itself, and runs each context cold."""

import base64

import pytest
from engine_rig import bits, decode, generate, noise
from image_rig import KINDS_OF_SIGHT, SeeingRig, data_url, image_ids, image_part, pixels, png, saved, turn
from msgspec.structs import replace
from tiny_vision import KINDS, write_seeing_model

from tokend.daemon.decoding.speculation import drafter
from tokend.daemon.engine.scheduling import slices
from tokend.daemon.ops import image_store
from tokend.daemon.protocol import limits
from tokend.daemon.protocol.commands import (
    Decode,
    Detokenize,
    Drop,
    Generate,
    Logits,
    Prefill,
    Restore,
    Rewind,
    Score,
    Snapshot,
    Tokenize,
)
from tokend.daemon.protocol.events import Progress
from tokend.kernels.state import PAGE_TOKENS
from tokend.models.gguf_file import open_gguf

A, B = png(0), png(1)
each_kind = pytest.mark.parametrize("kind", KINDS_OF_SIGHT)


@pytest.fixture
def kind():
    return "idefics3"


@pytest.fixture
def rig(seeing_model, kind, monkeypatch):
    monkeypatch.setattr(slices, "SLICE_SECONDS", 1000)
    return SeeingRig(seeing_model(kind))


def look(*parts, **fields):
    return Prefill(messages=[turn(*parts)], **fields)


def ask(*parts, count=8, **fields):
    return replace(generate([], count), tokens=None, messages=[turn(*parts)], **fields)


def see(rig, session, *parts):
    """Sets a session, and compares it with the oracle."""
    done = rig.call(look(*parts), session)
    assert rig.assert_exact(session, rig.tokenize(turn(*parts))) == 0
    return done


def after_images(tokens):
    return tokens.index(image_ids(tokens)[-1]) + 1


def with_keys(folder, kind, change):
    """`change` is given the metadata of the usual tiny model, and returns what to replace."""
    usual = open_gguf(write_seeing_model(folder, kind)[0]).metadata
    (folder / "changed").mkdir()
    return write_seeing_model(folder / "changed", kind, keys=change(usual))[0]


class TestBinding:
    @each_kind
    def test_each_image_lies_where_its_part_does(self, rig):
        of_a, of_b = (image_ids(rig.tokenize(turn(image))) for image in (A, B))
        tokens = rig.tokenize(turn("x", B, "y", A, B, "z"))
        assert image_ids(tokens) == of_b + of_a + of_b and not set(of_a) & set(of_b)
        places = [tokens.index(token) for token in (ord("x"), of_b[0], ord("y"), of_a[0], ord("z"))]
        assert places == sorted(places)
        assert see(rig, "s", "x", B, "y", A, B, "z").position == len(tokens)

    @pytest.mark.parametrize("written", ["", "<image><image>"])
    def test_a_wrong_count_of_markers_fails_that_command_alone(self, tmp_path, written):
        key = "tokenizer.chat_template"
        rig = SeeingRig(with_keys(tmp_path, "idefics3", lambda usual: {key: usual[key].replace("<image>", written)}))
        see(rig, "s", "Before.")
        calls = rig.send(generate(noise(0, 40), 12), "other"), rig.send(look(A, "What?"))
        rig.wait(*calls)
        assert calls[1].error.code == "bad_request" and f"{written.count('<')} time(s)" in calls[1].error.message
        assert rig.cold.would_draw(noise(0, 40), calls[0].tokens)
        rig.assert_exact("s", rig.tokenize(turn("Before.")))

    @each_kind
    @pytest.mark.parametrize("token_type", [3, 4, 1], ids=["control", "user-defined", "normal"])
    def test_text_cannot_forge_a_marker(self, tmp_path, kind, token_type):
        key, added = "tokenizer.ggml.token_type", KINDS[kind].tokens

        def retyped(usual):
            return {key: [*map(int, usual[key][: -len(added)]), *[token_type] * len(added)]}

        rig = SeeingRig(with_keys(tmp_path, kind, retyped))
        marker, real = KINDS[kind].written, image_ids(rig.tokenize(turn(A)))
        for forged in [marker], [marker[:3], marker[3:]], ["".join(added)]:
            assert image_ids(rig.tokenize(turn(*forged))) == []
            tokens = rig.tokenize(turn(*forged, role="system"), turn(*forged, "!", A, "?", *forged))
            assert image_ids(tokens) == real and tokens.index(ord("!")) < tokens.index(real[0]) < tokens.index(ord("?"))
            assert rig.call(Detokenize(tokens=tokens)).text.count("".join(forged)) >= 3
        assert image_ids(rig.call(Tokenize(text=marker, special=True)).tokens) == []

        # Nor may healing take an image's rows for the text of their placeholder.
        see(rig, "s", A)
        kept = rig.tokens_of()[: after_images(rig.tokens_of())]
        rig.call(Rewind(position=len(kept)))
        done = rig.call(decode(4, heal=True))
        assert done.healed == 0 and rig.cold.would_draw(kept, done.tokens)

    def test_an_image_that_a_tools_result_cannot_show_follows_it(self, tmp_path):
        key, shown = "tokenizer.chat_template", "part.type == 'image'"
        hidden = f"{shown} and message.role == 'user'"
        rig = SeeingRig(with_keys(tmp_path, "idefics3", lambda usual: {key: usual[key].replace(shown, hidden)}))
        asked, result = turn(B, "Look."), {"role": "tool", "content": "Taken."}
        assert rig.tokenize(asked, turn(A, "Taken.", role="tool")) == rig.tokenize(asked, result, turn(A))

    def test_no_field_takes_an_images_id(self, rig):
        see(rig, "s", A, "What?")
        tokens = rig.tokens_of()
        id = image_ids(tokens)[0]
        for command in (
            Prefill(tokens=tokens),
            Prefill(tokens=[id], append=True),
            Generate(tokens=tokens),
            Score(continuations=[[1, id]]),
            Decode(prediction=[id]),
            Decode(logit_bias={str(id): 100}),
        ):
            error = rig.refusal(command)
            assert error.code == "bad_request" and "row of an image" in error.message
        rig.assert_exact("s", tokens)

    def test_a_part_with_no_picture_cannot_borrow_one(self, rig):
        see(rig, "s", A)
        for part in {"type": "image"}, {"type": "image_url", "image_url": {}}, {"type": "input_image", "file_id": "x"}:
            assert "`messages[0].content[1]`" in rig.refusal(look("Again:", part, append=True)).message

    @each_kind
    def test_appended_messages_keep_the_earlier_images(self, rig):
        reply = rig.call(ask(A, "What?", choices=["A cat."], ignore_eos=False)).content
        rig.call(look(B, "And this?", append=True))
        rig.assert_exact("s", rig.tokenize(turn(A, "What?"), turn(reply, role="assistant"), turn(B, "And this?")))


class TestEncodedOnce:
    @each_kind
    def test_a_second_question_costs_only_the_question(self, rig):
        see(rig, "first", A, "What is it? " * 9)
        encoded, run = rig.encoded_rows, rig.tokens_run()
        done = see(rig, "second", A, "Why?")
        assert done.cached >= after_images(rig.tokens_of("second"))
        assert (rig.encoded_rows, rig.tokens_run()) == (encoded, run + done.computed)

    @each_kind
    def test_after_other_words_it_is_run_but_not_encoded(self, rig):
        see(rig, "s", A)
        encoded = rig.encoded_rows
        see(rig, "s", "First some words.", A, "And again:", A)
        assert rig.encoded_rows == encoded

    @each_kind
    def test_commands_that_come_together_share_the_work(self, rig, seeing_model, kind):
        alone = SeeingRig(seeing_model(kind))
        see(alone, "s", A)
        rig.wait(*[rig.send(look(str(index), A), str(index)) for index in range(5)])
        assert rig.encoded_rows == alone.encoded_rows
        rig.assert_exact("4", rig.tokenize(turn("4", A)))

    @each_kind
    @pytest.mark.parametrize("first", ["What?", "What is it? " * 130], ids=["short", "long"])
    def test_the_disk_cache_serves_the_next_daemon(self, seeing_model, kind, tmp_path, first):
        earlier, later = (SeeingRig(seeing_model(kind), cache_dir=tmp_path, ctx=2048) for _ in range(2))
        earlier.call(look("Look at this picture of mine, if you would.", A, first))
        earlier.drain()
        done = see(later, "s", "Look at this picture of mine, if you would.", A, "Why?")
        assert done.cached >= after_images(later.tokens_of())
        see(later, "s", "Other words.", A)
        assert later.encoded_rows == 0

    def test_damaged_rows_on_disk_are_encoded_again(self, seeing_model, tmp_path):
        earlier, later = (SeeingRig(seeing_model("gemma3"), cache_dir=tmp_path) for _ in range(2))
        earlier.call(look(A))
        earlier.drain()
        [path] = tmp_path.rglob("*.rows")
        path.write_bytes(path.read_bytes()[:-4] + b"\0\0\0\0")
        see(later, "s", "Other words.", A)
        assert later.encoded_rows == earlier.encoded_rows

    def test_a_command_may_keep_its_image_off_the_disk(self, seeing_model, tmp_path):
        rig = SeeingRig(seeing_model("gemma3"), cache_dir=tmp_path)
        rig.call(look(A, disk_cache=False))
        rig.drain()
        assert [path for path in tmp_path.rglob("*") if path.suffix in (".rows", ".full", ".window", ".end")] == []

    def test_the_same_pixels_are_one_image_however_they_come(self, rig, tmp_path, monkeypatch):
        monkeypatch.chdir(tmp_path)
        (path := tmp_path / "a b%.png").write_bytes(A)
        wrapped = "data:image/jpeg;base64," + base64.encodebytes(A).decode().rstrip("=\n")
        urls = path, path.name, path.as_uri(), wrapped, data_url(saved(pixels(0), "WEBP", lossless=True))
        parts = [*map(image_part, urls), {"type": "input_image", "image_url": data_url(A)}]
        see(rig, "s", A)
        assert [rig.call(look(part)).computed for part in parts] == [0] * len(parts)


class TestNeverConfused:
    @each_kind
    def test_one_bit_of_a_pixel_makes_another_image(self, rig, tmp_path):
        other = pixels(0)
        red, green, blue = other.getpixel((59, 39))
        other.putpixel((59, 39), (red, green, blue ^ 1))
        for data in A, saved(other):
            (path := tmp_path / "shot.png").write_bytes(data)
            done = rig.call(look(image_part(path)))
            rig.assert_exact("s", tokens := rig.tokenize(turn(data)))
            assert done.cached <= tokens.index(image_ids(tokens)[0])

    @pytest.mark.parametrize("before", range(PAGE_TOKENS - 2, PAGE_TOKENS + 1))
    def test_images_whose_ids_collide_stay_apart(self, seeing_model, tmp_path, monkeypatch, before):
        """With one id to draw from, two images differ only in the first, and in two daemons not even in that."""
        monkeypatch.setattr(image_store, "NUM_IDS", 1)
        apart, path = SeeingRig(seeing_model("qwen3vl")), seeing_model("qwen3vl")
        words = "x" * (before - apart.call(Tokenize(messages=[turn(A)])).tokens.index(limits.FIRST_IMAGE_ID))

        def bits_of(rig, image):
            rig.call(look(words, image))
            return bits(rig.call(Logits(full=True)))

        expected = bits_of(SeeingRig(path), B)
        first = SeeingRig(path, cache_dir=tmp_path)
        assert bits_of(first, A) != expected == bits_of(first, B)
        first.call(Snapshot(path=str(tmp_path / "b.snap")))
        first.drain()
        assert bits_of(SeeingRig(path, cache_dir=tmp_path), B) == expected
        apart.call(Restore(path=str(tmp_path / "b.snap")))
        assert bits(apart.call(Logits(full=True))) == expected

    def test_an_id_is_not_given_again_while_the_cache_holds_it(self, seeing_model, monkeypatch):
        monkeypatch.setattr(image_store, "NUM_IDS", 1)
        monkeypatch.setattr(image_store, "SPARE_FIRST_IDS", 0)
        rig, first_ids = SeeingRig(seeing_model("qwen3vl")), set()
        for seed in range(6):
            rig.call(look(png(seed)))
            first_ids.add(image_ids(rig.tokens_of())[0])
            rig.calls.clear()
        assert len(first_ids) == 6

    def test_another_encoder_shares_nothing(self, seeing_model, tmp_path):
        first = SeeingRig(seeing_model("gemma3"), cache_dir=tmp_path)
        first.call(look(A))
        first.drain()
        second = SeeingRig(write_seeing_model(tmp_path, "gemma3", seed=1)[0], cache_dir=tmp_path)
        see(second, "s", A)
        assert second.encoded_rows == first.encoded_rows


class TestEncoding:
    def start(self, rig, *parts, **fields):
        """Returns when the first tile is encoded."""
        before, call = rig.encoded_rows, rig.send(look(*parts, **fields))
        rig.until(lambda: rig.encoded_rows > before)
        return call

    def test_it_shows_progress(self, rig):
        call, events = rig.send(look("Two:", A, B, progress=True)), []
        send, call.send = call.send, lambda event: (events.append(event), send(event))
        total = rig.wait(call).done.position
        tiles = [(event.tiles_done, event.tiles) for event in events if isinstance(event, Progress) and event.tiles]
        assert tiles == [(done, 14) for done in (*range(8), *range(7, 15))]
        assert call.progressed == sorted(call.progressed) and call.progressed[-1] == (total, total)
        assert rig.wait(rig.send(look(png(2)))).progressed == []

    def test_a_cancel_stops_it_and_keeps_the_tiles_that_were_done(self, rig):
        see(rig, "s", "Before.")
        call = self.start(rig, A)
        one_tile = rig.encoded_rows
        rig.until(lambda: rig.encoded_rows == 4 * one_tile)
        rig.engine.cancel(call.request)
        assert rig.wait(call).done.finish == "cancelled" and rig.encoded_rows == 4 * one_tile
        rig.assert_exact("s", rig.tokenize(turn("Before.")))
        see(rig, "s", A)
        assert rig.encoded_rows <= 8 * one_tile  # of seven, the last may have been done but not yet taken

    def test_a_cancel_leaves_the_image_to_another_who_waits_for_it(self, rig):
        first = self.start(rig, A)
        waiting = [rig.send(look(str(index), A), str(index)) for index in range(3)]
        rig.engine.step()
        rig.engine.cancel(first.request)
        rig.engine.cancel(waiting[2].request)
        rig.wait(first, *waiting)
        for name in "01":
            rig.assert_exact(name, rig.tokenize(turn(name, A)))

    def test_it_gives_way_to_interactive_work(self, rig):
        slow = self.start(rig, A, priority="background")
        urgent = rig.wait(rig.send(generate(noise(0, 20), 2, priority="interactive"), "typing"))
        assert not slow.endings and rig.cold.would_draw(noise(0, 20), urgent.tokens)
        rig.wait(slow)
        rig.assert_exact("s", rig.tokenize(turn(A)))

    @each_kind
    def test_slices_of_any_length_give_the_same_bits(self, rig, monkeypatch):
        monkeypatch.setattr(slices, "SLICE_SECONDS", 0)
        calls = rig.send(look(A, B, "What?")), rig.send(generate(noise(0, 20), 20), "beside")
        rig.wait(*calls)
        rig.assert_exact("s", rig.tokenize(turn(A, B, "What?")))


@each_kind
class TestAsForText:
    def test_a_rewind_to_anywhere(self, rig):
        see(rig, "s", "a", A, "b")
        tokens = rig.tokens_of()
        rig.call(Snapshot(name="whole"))
        first, end = tokens.index(image_ids(tokens)[0]), after_images(tokens)
        for position in end + 1, end, end - 1, (first + end) // 2, first + 1, first:
            rig.call(Restore(name="whole"), "fork")
            rig.call(Rewind(position=position), "fork")
            rig.call(Prefill(tokens=[5, 6], append=True), "fork")
            rig.assert_exact("fork", [*tokens[:position], 5, 6])
        assert rig.assert_exact("s", tokens) == 0

    def test_evicted_state_is_rebuilt_though_the_file_is_gone(self, seeing_model, kind, tmp_path, monkeypatch):
        monkeypatch.setattr(limits, "IMAGE_ROW_BYTES", 0)
        rig = SeeingRig(seeing_model(kind), room=256)
        (path := tmp_path / "a.png").write_bytes(A)
        rig.call(look(image_part(path), "What?"))
        path.unlink()
        encoded = rig.encoded_rows
        rig.call(Prefill(tokens=noise(0, rig.engine.context)), "other")
        assert rig.assert_exact("s", rig.tokenize(turn(A, "What?"))) > 0 and rig.encoded_rows > encoded

    @pytest.mark.parametrize("source", ["context", "model"])
    def test_speculation_changes_no_token(self, seeing_model, kind, monkeypatch, source):
        monkeypatch.setattr(drafter.DraftGain, "pays", lambda *_: True)
        path = seeing_model(kind)
        plain = SeeingRig(path).call(ask(A, "What?", count=24, speculate=False)).tokens
        rig = SeeingRig(path, drafts=[source], draft_model=str(path) if source == "model" else None)
        done = rig.call(ask(A, "What?", count=24, prediction=plain))
        assert done.drafted > 0 and done.tokens == plain and rig.cold.would_draw(rig.tokenize(turn(A, "What?")), plain)

    def test_scores_of_the_prompt_and_of_continuations(self, rig):
        tokens = rig.tokenize(turn("a", A, "What?"))
        scored, end = rig.call(ask("a", A, "What?", count=0, prompt_logprobs=1)).prompt_logprobs, after_images(tokens)
        assert [each.token for each in scored] == tokens
        assert [each.token for each in scored[1:] if each.logprob is None] == image_ids(tokens)
        assert [each.logprob for each in scored[end:]] == list(rig.cold.scores(tokens[:end], tokens[end:]))
        [score] = rig.call(Score(continuations=[[7, 8, 9]])).scores
        assert score.logprobs == list(rig.cold.scores(tokens, [7, 8, 9]))


def test_a_prediction_head_changes_no_token(tmp_path):
    from tiny_heads import write_with_head

    rig = SeeingRig(write_seeing_model(tmp_path, "qwen35", write=write_with_head)[0], drafts=["head"])
    for question in "What?", "Why?":
        done = rig.call(ask(A, question, count=24))
        assert done.drafted > 0 and rig.cold.would_draw(rig.tokenize(turn(A, question)), done.tokens)


@pytest.mark.parametrize("kind", ["gemma4"])
def test_a_span_may_be_longer_than_a_chunk(rig):
    see(rig, "s", "a", A, "b")
    tokens = rig.tokens_of()
    assert len(image_ids(tokens)) > rig.backend.chunk_tokens and see(rig, "again", "a", A, "c").computed < 16
    rig.call(Rewind(position=100))
    rig.assert_exact("s", tokens[:100])


class TestRefusals:
    @pytest.mark.parametrize(
        ("url", "code", "words"),
        [
            ("https://example.invalid/a.png", "bad_request", "does not fetch"),
            ("file://example.invalid/a.png", "bad_request", "names the host"),
            ("data:image/png,abc", "bad_request", "not in base64"),
            ("data:image/png;base64,ab$d", "bad_request", "base64 is damaged"),
            ("data:image/png;base64,", "bad_request", "not a PNG"),
            (data_url(A[:-40]), "bad_request", "damaged PNG"),
            (base64.b64encode(A).decode(), "not_found|io_error", "data: URL"),
            ("absent.png", "not_found", "no file absent.png"),
            (".", "bad_request", "not a regular file"),
            ("a\0b", "bad_request", "cannot name a file"),
        ],
        ids=lambda value: value[:24],
    )
    def test_a_bad_image_is_named_and_changes_nothing(self, rig, url, code, words):
        before = rig.call(look("Before.")).state
        error = rig.refusal(look(A, "and", image_part(url)))
        assert error.code in code.split("|") and words in error.message and len(error.message) < 500
        assert error.message.startswith("`messages[0].content[2]`")
        assert rig.encoded_rows == 0 and rig.call(Logits()).state == before

    def test_too_many_are_refused_unread(self, rig):
        error = rig.refusal(look(*[image_part("absent.png")] * (limits.IMAGES + 1)))
        assert error.code == "too_large" and f"limit is {limits.IMAGES}" in error.message

    def test_a_huge_file_is_refused(self, rig, tmp_path):
        with (path := tmp_path / "huge.png").open("wb") as file:
            file.write(A)
            file.truncate(1 << 40)
        assert rig.refusal(look(image_part(path))).code == "too_large"

    def test_what_cannot_fit_the_context_is_not_encoded(self, seeing_model):
        rig = SeeingRig(seeing_model("gemma3"), ctx=64)
        for parts in [A, B, image_part("unread.png")], [A, "x" * 40]:
            error = rig.refusal(look(*parts))
            assert error.code == "context_overflow" and error.needed > error.available == 64
        assert rig.encoded_rows == 0

    def test_held_files_are_bounded_and_a_drop_frees_them(self, rig, monkeypatch):
        monkeypatch.setattr(limits, "HELD_IMAGE_BYTES", len(A) + len(B) - 1)
        rig.call(look(A, A), "first")
        assert rig.refusal(look(B)).code == "out_of_memory"
        rig.call(Drop(), "first")
        rig.calls.clear()
        see(rig, "s", B)
