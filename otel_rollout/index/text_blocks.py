"""Finds any stretch of text in conversations.

The text of up to 64 rollouts makes a block, stored beside the list of its words and the rollouts that have each.
The list is far shorter than the text and answers for one word, or part of one. The text is read only to confirm
a phrase. FTS5 can match inside a word only with its trigram tokenizer, which takes several times as long to build.
"""

from __future__ import annotations

import functools
import itertools
import re
import unicodedata
from array import array
from collections import defaultdict
from collections.abc import Callable, Sequence
from operator import itemgetter

import zstandard

# A bit of a 64-bit integer stands for each rollout of a block.
BLOCK_ROLLOUTS = 64
_EVERY_MEMBER = 2**BLOCK_ROLLOUTS - 1
# Where this many words contain a piece, reading the text is quicker than going through them.
_MOST_WORDS = 32
_TOP_BIT = bytes(byte >> 7 for byte in range(256))

Answer = Callable[[], list[int]]
Start = Callable[..., Answer]
Block = dict[str, bytes]
"""The columns of `text_blocks` but `members`: `words`, their `owners`, the `text`, and where each rollout's `ends`.

`owners` has a row for each eight rollouts, in which each word has a byte with a bit for each of them.
"""


def fold(text: str) -> bytes:
    """The form in which text is compared: as UTF-8, in one case, and with each character spelled in one way."""
    data = text.encode(errors="backslashreplace").lower()
    if text.isascii():
        return data
    # Most lines of most texts need no more than that.
    is_beyond_ascii, pieces, end = data.translate(_TOP_BIT), [], 0
    while (found := is_beyond_ascii.find(1, end)) >= 0:
        start = data.rfind(b"\n", 0, found) + 1
        pieces.append(data[end:start])
        end = len(data) if (end := data.find(b"\n", found)) < 0 else end
        pieces.append(_fold_unicode(data[start:end]))
    return b"".join([*pieces, data[end:]])


def _fold_unicode(line: bytes) -> bytes:
    return unicodedata.normalize("NFKC", unicodedata.normalize("NFKC", line.decode()).casefold()).encode()


def build_block(texts: Sequence[str]) -> Block:
    whole, ends = bytearray(), array("Q")
    numbers: dict[bytes, int] = defaultdict(itertools.count().__next__)
    rows = [0] * (BLOCK_ROLLOUTS // 8)
    for position, text in enumerate(texts):
        folded = fold(text)
        if words := folded.split():
            # The first word is asked for twice, so that even one word gives a tuple.
            found, has_word = itemgetter(words[0], *words)(numbers), bytearray(len(numbers))
            for number in found:
                has_word[number] = 1
            rows[position // 8] |= int.from_bytes(has_word, "little") << position % 8
        whole += folded
        ends.append(len(whole))
    return {
        "words": b"\n".join(numbers) + b"\n",
        "owners": b"".join(row.to_bytes(len(numbers), "little") for row in rows),
        "ends": ends.tobytes(),
        "text": zstandard.ZstdCompressor(level=1, write_checksum=True).compress(whole),
    }


def search_block(column: Callable[[str], bytes], wanted: bytes, start: Start = functools.partial) -> Answer:
    """A function that gives the positions in the block of the rollouts that hold the text.

    `start` gets the call that confirms a phrase, and may begin it on another thread.
    """
    words, pieces = b"\n" + column("words"), _pieces(wanted)
    if not all(map(words.__contains__, pieces)):
        return list
    owners, candidates, is_certain = column("owners"), _EVERY_MEMBER, wanted.split() == [wanted]
    # The longest words are mostly the rarest, and narrow a phrase down as far as all would.
    for piece in pieces[:2]:
        if (holders := _owners_of(piece, words, owners)) is None:
            is_certain = False
        else:
            candidates &= holders
    positions = [position for position in range(BLOCK_ROLLOUTS) if candidates >> position & 1]
    if is_certain or not positions:
        return positions.copy
    return start(_holding, wanted, positions, column("text"), column("ends"))


def _holding(wanted: bytes, positions: list[int], packed_text: bytes, packed_ends: bytes) -> list[int]:
    text, ends = zstandard.decompress(packed_text), [0, *memoryview(packed_ends).cast("Q")]
    return [at for at in positions if at + 1 < len(ends) and text.find(wanted, ends[at], ends[at + 1]) >= 0]


@functools.lru_cache(maxsize=4)
def _pieces(wanted: bytes) -> list[bytes]:
    """Its words, longest first. Where white space bounds one, it has the line break that bounds it in the list."""
    words = re.finditer(rb"\S+", wanted)
    pieces = (b"\n" * (word.start() > 0) + word[0] + b"\n" * (word.end() < len(wanted)) for word in words)
    return sorted(pieces, key=len, reverse=True)


def _owners_of(piece: bytes, words: bytes, owners: bytes) -> int | None:
    """A bit for each rollout that has a word with the piece in it. None if there are too many such words."""
    holders, word, start = 0, -1, 0
    for _ in range(_MOST_WORDS):
        if holders == _EVERY_MEMBER or (at := words.find(piece, start)) < 0:
            return holders
        word += words.count(b"\n", start, at + 1)
        holders |= int.from_bytes(owners[word :: 8 * len(owners) // BLOCK_ROLLOUTS], "little")
        start = words.index(b"\n", at + 1)
    return None
