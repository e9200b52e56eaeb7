"""Tokens and merges as the file's bytes, against lists and dicts of the same strings."""

import pickle
import random

import pytest

from tokend.models.string_table import StringIndex, StringTable

ODD = ["", "a", "\0", "a\0", "é", "\udcc3", "\udca9", "\1" + "\0" * 7, "x" * 256, "12345678", "123456789"]
ALIKE = [f"same head{number:03}same tail" for number in range(20)]


def strings(seed, count=5000):
    rng = random.Random(seed)
    made = ["".join(rng.choices("ab Ġ", k=rng.randrange(1, 12))) for _ in range(count)]
    return [*made, *ODD, *ALIKE, *ODD]


@pytest.mark.parametrize("expected", [[], [""], strings(0)], ids=len)
def test_a_table_reads_as_the_list_before_and_after_it_is_decoded(expected):
    table = pickle.loads(pickle.dumps(StringTable.of(expected)))
    for _ in range(2):
        assert [table[index] for index in range(-len(table), len(table))] == expected * 2
        assert table[3:90:2] == expected[3:90:2]
        with pytest.raises(IndexError):
            table[len(expected)]
        assert table == expected == list(table) and table == StringTable.of(expected) != StringTable.of(["other"])


@pytest.mark.parametrize("last", [True, False])
@pytest.mark.parametrize("padding", [0, 100_000])
def test_an_index_answers_as_a_dict_whether_or_not_it_has_become_one(last, padding):
    listed = strings(1) + [f"<{number}>" for number in range(padding)]
    expected = {text: index for index, text in list(enumerate(listed))[:: 1 if last else -1]}
    index = StringIndex(StringTable.of(listed), last=last)
    for text in [
        *strings(2, 100),
        *listed[: 200 if padding else 2000],
        "\ud800",
        "\udcc3\udca9",
        "same head999same tail",
    ]:
        assert (index.get(text), text in index) == (expected.get(text), text in expected), repr(text)
    assert ("_dict" in vars(index)) == (not padding)
    assert dict(index) == expected
