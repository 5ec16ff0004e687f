"""A loop's result repeats what its calls returned, with padding in between."""

import random

from hypothesis import given
from hypothesis import strategies as st

from otel_rollout.journal import tape

# With so few different bytes, pieces resemble each other and the padding.
PIECES = st.lists(st.lists(st.sampled_from([b"\0" * 9, b"a" * 40, b"ab"]), max_size=8).map(b"".join), max_size=8)


def gather(pieces, value):
    tapes, ranges = tape.Tapes(), []
    floats = tapes.tapes[tape.FLOATS]
    for piece in pieces:
        floats.append(piece, [])
    before = tapes.size()
    floats.store(value, ranges, scattered=True)
    return tapes.read(tape.FLOATS, ranges), tapes.size() - before


@given(PIECES, PIECES, st.randoms())
def test_any_mix_of_old_and_new_pieces_reads_back_the_same(old, new, rng):
    value = b"".join(rng.sample(old + new, len(old + new)))
    assert gather(old, value)[0] == value


def test_replies_of_any_length_are_not_stored_again():
    rng, padding = random.Random(0), b"\0" * 500
    replies = [rng.randbytes(rng.randrange(100, 3000)) for _ in range(1500)]
    value = padding.join(replies)
    read, added = gather(replies, value)
    assert read == value
    assert added < len(value) / 100
