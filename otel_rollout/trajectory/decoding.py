"""Turns token ids into text, from a `tokenizer.json` that any version of the `tokenizers` library wrote."""

from __future__ import annotations

import functools
import itertools
import operator
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import msgspec

from otel_rollout._base.guard import reraise_interrupt
from otel_rollout._base.redaction import own_secrets, scrub, scrub_after
from otel_rollout.trajectory.lazy import LazyList

CONTEXT_TOKENS = 8
"""How many tokens before a stretch can change its text."""
BROKEN = "\ufffd"
"""What a decoder writes for some bytes of a character whose other bytes are in another token."""

_LARGEST_VOCABULARY, _NEGATIVE_IDS = 1 << 21, 1 << 16
_REMEMBERED_TASKS, _LONGEST_REMEMBERED_TASK = 32, 1 << 14

# Byte-level BPE writes a printable byte as itself, and the other bytes as the characters from U+0100 on.
_PRINTABLE = [*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)]
_BYTE_OF = {chr(byte): chr(byte) for byte in _PRINTABLE} | {
    chr(0x100 + index): chr(byte) for index, byte in enumerate(sorted(set(range(0x100)).difference(_PRINTABLE)))
}


class Decoder:
    """Decodes ids with a tokenizer's function. It never raises: an id that has no text reads as `<id 123>`."""

    def __init__(self, decode: Callable[[Sequence[int]], str], *, needs_context: bool = True) -> None:
        self._decode = decode
        self.needs_context = needs_context
        """Whether a token's text depends on the token before it, as a leading space does in SentencePiece."""
        self.redact_patterns: bool | None = None
        """The worker's setting, by which a reader takes secrets out of the text. None leaves that to the caller."""
        self.delimiters: dict[str, Any] | None = None
        """The tokenizer's `control_tokens`, and what the worker learnt of its chat template."""
        self.vocabulary_of: Callable[[Iterable[int]], dict[str, Any]] | None = None
        """Gives a `tokenizer.json` with just the tokens of some ids, from which another machine can decode those."""
        self._tasks: dict[object, str] = {}

    def decode(self, ids: Sequence[int]) -> str:
        text = self.decode_raw(ids)
        return text if self.redact_patterns is None else scrub(text, self.redact_patterns)

    def decode_task(self, ids: Sequence[int]) -> str:
        """As `decode`, for a first prompt. The other rollouts of its group have it too, so its text is remembered."""
        if not (isinstance(ids, LazyList) and len(ids) <= _LONGEST_REMEMBERED_TASK and (packed := ids.key())):
            return self.decode(ids[:])
        if (text := self._tasks.get(key := (packed, own_secrets()))) is None:
            if len(self._tasks) >= _REMEMBERED_TASKS:
                self._tasks.clear()
            text = self._tasks[key] = self.decode(ids[:])
        return text

    def decode_raw_after(self, before: Sequence[int], ids: Sequence[int]) -> str:
        """The text that `ids` add to that of the ids before them, with any secrets still in it."""
        for length in range(min(len(before), CONTEXT_TOKENS), 0, -1) if self.needs_context else ():
            # A context that begins within a character would spoil the bytes that follow it.
            known = self.decode_raw(before[-length:])
            if BROKEN not in known and (joined := self.decode_raw([*before[-length:], *ids])).startswith(known):
                return joined[len(known) :]
        return self.decode_raw(ids)

    def dropped_space(self, before: Sequence[int] | None, ids: Sequence[int] | None) -> str:
        """The space between two stretches that the second lacks when it is decoded alone, as in SentencePiece."""
        if not (self.needs_context and before and ids):
            return ""
        first = ids[:1]
        space = self.decode_raw_after(before[-CONTEXT_TOKENS:], first).removesuffix(self.decode_raw(first))
        return space if space.isspace() else ""

    def clean(self, earlier: Sequence[str], raw: str) -> str:
        """A raw text without its secrets, and without the rest of one that began in the earlier texts."""
        return raw if self.redact_patterns is None else scrub_after(earlier, raw, self.redact_patterns)

    def decode_raw(self, ids: Sequence[int]) -> str:
        """The text with any secrets still in it."""
        if (text := self._try(ids)) is not None:
            return text
        # The good ids go in whole stretches, since a character may span tokens.
        is_bad = functools.cache(lambda token: self._try([token]) is None)
        pieces = []
        for bad, run in itertools.groupby(ids, lambda token: type(token) is not int or is_bad(token)):
            stretch = list(run)
            text = None if bad else self._try(stretch)
            pieces.append("".join(f"<id {token}>" for token in stretch) if text is None else text)
        return "".join(pieces)

    def _try(self, ids: Sequence[int]) -> str | None:
        try:
            return str(self._decode(ids)) if ids else ""
        except MemoryError:
            # The ids are good, and marking them as unknown would pass for the rollout's text.
            raise
        except Exception as error:
            reraise_interrupt(error)
            return None


class _AddedToken(msgspec.Struct):
    """A token that stands for its own text, such as a control token."""

    id: int
    content: str
    special: bool = False


class _Model(msgspec.Struct):
    """The vocabulary: ids by token, or for a Unigram model the tokens in order with their scores."""

    vocab: dict[str, int] | list[tuple[str, float]]


class _TokenizerJson(msgspec.Struct):
    """The part of a `tokenizer.json` that decoding needs, which is alike in formats 1.0 and 2.0."""

    model: _Model
    added_tokens: list[_AddedToken] = []
    decoder: dict[str, Any] | None = None
    version: str = "1.0"


def _added_by_id(described: _TokenizerJson, tokens: dict[int, str]) -> dict[int, str]:
    if described.version == "1.0":
        return {token.id: token.content for token in described.added_tokens}
    # In format 2.0 an added token's id may be a placeholder. The library gives it the vocabulary's, or else the next.
    known, unused = dict(zip(tokens.values(), tokens, strict=True)), itertools.count(len(tokens))
    contents = dict.fromkeys(token.content for token in described.added_tokens)
    return {known[content] if content in known else next(unused): content for content in contents}


def decoder_from_json(content: bytes) -> Decoder:
    """Raises `msgspec.DecodeError` where the content is not a `tokenizer.json`."""
    described = msgspec.json.decode(content, type=_TokenizerJson)
    vocabulary = described.model.vocab
    if isinstance(vocabulary, dict):
        tokens = dict(zip(vocabulary.values(), vocabulary, strict=True))
    else:
        tokens = {index: token for index, (token, _) in enumerate(vocabulary)}
    added = _added_by_id(described, tokens)
    steps = described.decoder and described.decoder.get("decoders", [described.decoder])
    if [step.get("type") for step in steps or ()] == ["ByteLevel"]:
        decoder = Decoder(_ByteTable(tokens, added).decode, needs_context=False)
    else:
        decoder = Decoder(_library_decode(tokens | added, described.decoder))
    decoder.vocabulary_of = functools.partial(_vocabulary_of, tokens, added, described.decoder)
    decoder.delimiters = {"control_tokens": [token.content for token in described.added_tokens if token.special]}
    return decoder


def _vocabulary_of(
    tokens: dict[int, str], added: dict[int, str], decoder: object, ids: Iterable[int]
) -> dict[str, Any]:
    used = sorted(ids)
    return {
        "model": {"vocab": {tokens[index]: index for index in used if index in tokens}},
        "added_tokens": [{"id": index, "content": added[index]} for index in used if index in added],
        "decoder": decoder,
    }


class _ByteTable:
    """The bytes of each id of a byte-level tokenizer, worked out when the id is first seen.

    They are kept as Latin-1 text, which Python joins faster than it joins bytes.
    """

    def __init__(self, tokens: dict[int, str], added: dict[int, str]) -> None:
        self._tokens = tokens
        # An added token stands for itself. Version 0 of the library garbles one such as "café", and version 1 does not.
        self._added = {index: token.encode().decode("latin-1") for index, token in added.items()}
        # A list is faster to look into than a dict. Its second half stays empty, so that a label's -100 finds nothing.
        size = min(max(itertools.chain(tokens, added), default=0) + 1, _LARGEST_VOCABULARY)
        self._bytes: list[Any] = [None] * (size + max(size, _NEGATIVE_IDS))

    def decode(self, ids: Sequence[int]) -> str:
        pieces = operator.itemgetter(*ids)(self._bytes)
        try:
            joined = "".join(pieces)
        except TypeError:
            pieces = list(pieces) if len(ids) > 1 else [pieces]
            for place in itertools.compress(itertools.count(), map(operator.not_, pieces)):
                new = ids[place]
                known = self._bytes[new] or (
                    self._added[new] if new in self._added else _token_bytes(self._tokens[new])
                )
                pieces[place] = self._bytes[new] = known
            joined = "".join(pieces)
        return joined if joined.isascii() else joined.encode("latin-1").decode(errors="replace")


def _token_bytes(token: str) -> str:
    try:
        return "".join(map(_BYTE_OF.__getitem__, token))
    except KeyError:
        return token.encode().decode("latin-1")


def _library_decode(tokens: dict[int, str], decoder: dict[str, Any] | None) -> Callable[[Sequence[int]], str]:
    """Version 0 cannot load what version 1 writes, so both get a plain vocabulary in the format that both read."""
    import tokenizers

    vocabulary = {token: index for index, token in enumerate(dict.fromkeys(tokens.values()))}
    renumbered = {original: vocabulary[token] for original, token in tokens.items()}
    model = {"type": "WordLevel", "vocab": vocabulary, "unk_token": next(iter(vocabulary))}
    described = {"version": "1.0", "added_tokens": [], "decoder": _in_format_1(decoder), "model": model}
    tokenizer = tokenizers.Tokenizer.from_str(msgspec.json.encode(described).decode())
    if hasattr(tokenizer, "compile"):
        tokenizer = tokenizer.compile()
    # The library leaves an unknown id out without a word, whereas looking it up here raises.
    return lambda ids: str(tokenizer.decode(list(map(renumbered.__getitem__, ids)), skip_special_tokens=False))


def _in_format_1(value: Any) -> Any:
    """Format 2.0 gives a regular expression as an object, where format 1.0 has only its text."""
    if isinstance(value, list):
        return list(map(_in_format_1, value))
    if isinstance(value, dict) and isinstance(value.get("Regex"), dict):
        return {"Regex": value["Regex"]["pattern"]}
    return {key: _in_format_1(item) for key, item in value.items()} if isinstance(value, dict) else value
