"""A snapshot file as bytes, for tests that alter one."""

import json

import xxhash


def parse(data):
    length = int.from_bytes(data[:8], "little")
    return json.loads(data[8 : 8 + length]), data[8 + length :]


def seal(data):
    """Repairs the checksum, by the rule in docs/snapshots.md."""
    return data[:37] + xxhash.xxh3_128_hexdigest(data[:37] + data[69:]).encode() + data[69:]
