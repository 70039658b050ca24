"""Seeded ways to damage a file, also behind its digests. TRACEMARK_FUZZ multiplies the number of rounds."""

import copy
import hashlib
import json
import os
import random
import struct
import zlib
from contextlib import contextmanager
from dataclasses import replace

from tracemark import TracemarkError
from tracemark.formats.asset.container import AssetWriter, align, open_asset
from tracemark.formats.asset.index import encode_index

WORDS = (0, 1, 2, 4, 0x7F, 0xFF, 0x100, 0xFFFF, 0x7FFFFFFF, 0x80000000, 0xFFFFFFFF)
VALUES = (None, True, 0, -1, 3, 2**31, 2**70, 0.5, 1e400, "", "x", "a +", "1 // 0", "\ud800", "\0", [], [0], [[]], {})


def rounds(count):
    """A generator of random numbers for each round. The first ones are the same however many there are."""
    return map(random.Random, range(round(count * float(os.environ.get("TRACEMARK_FUZZ", 1)))))


def flipped(data, position, mask=1):
    return data[:position] + bytes([data[position] ^ mask]) + data[position:][1:]


def overwritten(chance, data):
    """Of the same length."""
    at = chance.randrange(len(data))
    match chance.randrange(4):
        case 0:
            return flipped(data, at, 1 << chance.randrange(8))
        case 1:
            return flipped(data, at, chance.randrange(1, 256))
        case 2:
            at, word = at & ~3, struct.pack("<I", chance.choice(WORDS))
        case _:
            word = data[chance.randrange(len(data)) & ~3 :][:4]
    return (data[:at] + word + data[at + len(word) :])[: len(data)]


def mutated(chance, data):
    at, length = chance.randrange(len(data)), chance.randrange(1, 12)
    edits = [data[:at], data[:at] + data[at + length :], data[: at + length] + data[at:]]
    return chance.choice(edits) if chance.random() < 0.2 else overwritten(chance, data)


def slots(value):
    """Each place in some JSON, as a container and a key."""
    for key in value if isinstance(value, dict) else range(len(value)) if isinstance(value, list) else ():
        yield value, key
        yield from slots(value[key])


def mutated_json(chance, text):
    """Still JSON, with one value gone, changed or taken from another place."""
    places = list(slots(stored := json.loads(text)))
    container, key = chance.choice(places)
    alike = [other[at] for other, at in places if type(other[at]) is type(container[key])]
    if chance.random() < 0.15:
        del container[key]
    else:
        container[key] = copy.deepcopy(chance.choice(chance.choice([VALUES, alike])))
    return json.dumps(stored).encode()


def mutated_table(chance, table):
    """A debug table that still inflates."""
    return table[:8] + zlib.compress(overwritten(chance, zlib.decompress(table[8:])))


def signed_asset(index, data=b""):
    """An asset with these bytes as its index."""
    head = b"TMKA" + struct.pack("<IQ", 1, len(index)) + hashlib.sha256(index).digest() + index
    return head.ljust(align(len(head), 4096), b"\0") + bytes(data)


def with_index(source, edit):
    """The bytes of an asset whose index was changed by a function of its fields."""
    asset = open_asset(source)
    return signed_asset(encode_index(replace(asset.index, **edit(asset.index))), asset.data)


def save_with_segment(source, target, kind, edit):
    """Save a copy of an asset, with the first segment of a kind changed and all digests right."""
    asset, writer = open_asset(source), AssetWriter()
    chosen = [one.kind for one in asset.index.segments].index(kind)
    for number, one in enumerate(asset.index.segments):
        content = bytes(asset.read(number))
        writer.add_bytes(one.kind, one.name, edit(content) if number == chosen else content)
    writer.write(target, asset.index.parts, asset.index.routes, asset.index.states)


class Outcomes:
    """Counts the jobs that work and those that are refused. Any other error is the test's."""

    def __init__(self):
        self.read = self.refused = 0

    @contextmanager
    def of(self, naming=""):
        try:
            yield
        except TracemarkError as error:
            assert naming in str(error)
            self.refused += 1
        else:
            self.read += 1
