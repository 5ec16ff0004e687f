"""Decodes the token ids of a rollout's calls, each token once, though later prompts and the loop's result repeat it."""

from __future__ import annotations

import functools
from bisect import bisect_right
from collections import deque
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import msgspec

from otel_rollout.trajectory.calls import ModelCall, Text
from otel_rollout.trajectory.decoding import BROKEN, CONTEXT_TOKENS, Decoder
from otel_rollout.trajectory.dialects import read_call
from otel_rollout.trajectory.lazy import Lazy, LazyList, LazyText, find_tail, plain, shared_length
from otel_rollout.trajectory.tokens import mask_flags, mask_runs

_RECENT_PROMPTS = 4
_LONGEST_CHANGE = 256
_REMEMBERED_TOKENS = 1 << 18


class _DecodedOnUse(LazyText):
    """A text that is kept in the pieces that it was decoded in. Prompts share those, so keeping them costs little."""

    __slots__ = ("_decode", "_pieces")

    def __init__(self, decode: Callable[[], list[str]]) -> None:
        self._decode = decode
        self._pieces: list[str] | None = None

    def plain(self) -> str:
        return "".join(self.pieces())

    def after(self, earlier: object) -> tuple[int, str] | None:
        if not isinstance(earlier, _DecodedOnUse):
            return None
        before, pieces = earlier.pieces(), self.pieces()
        return (sum(map(len, before)), "".join(pieces[len(before) :])) if pieces[: len(before)] == before else None

    def pieces(self) -> list[str]:
        if self._pieces is None:
            self._pieces = self._decode()
        return self._pieces


class _Stretches(Lazy):
    """A response split by its mask, which few readers need."""

    __slots__ = ("_split",)

    def __init__(self, split: Callable[[], list[tuple[bool, str]]]) -> None:
        self._split = split

    def plain(self) -> list[tuple[bool, str]]:
        return self._split()


class _Prompt(msgspec.Struct):
    """A prompt's text in pieces, so that the next prompt can keep those that it shares."""

    ids: Sequence[int]
    ends: list[int]
    """The number of ids up to the end of each piece."""
    pieces: list[str]
    replies: list[Sequence[int]]


_NO_PROMPT = _Prompt([], [], [], [])


class TextDecoder:
    """Gives the calls of one rollout their text."""

    def __init__(self, decoder: Decoder) -> None:
        self.decoder = decoder
        self._recent: deque[_Prompt] = deque(maxlen=_RECENT_PROMPTS)
        self._texts: dict[tuple[object, ...], tuple[Sequence[int], str]] = {}
        self._replies: dict[tuple[int, bool], tuple[Sequence[int], str]] = {}
        self._tail: tuple[object, int, Sequence[int]] = (None, 0, ())
        self._remembered = 0

    def lazy_text(self, call: ModelCall) -> Text | None:
        """A `Text` whose strings and stretches are lazy. None for a call without token ids."""
        reply = call.choices[0] if call.choices else call.choice
        ids, mask = reply.token_ids, reply.mask
        if call.prompt_ids is None and ids is None:
            return None
        prompt: Any = None if call.prompt_ids is None else _DecodedOnUse(functools.partial(self._prompt_pieces, call))
        if ids is None:
            return Text(prompt, None, None, self.decoder.delimiters)
        stretches: Any = None
        if mask is not None and len(mask) == len(ids) and not all(mask_flags(mask)):
            stretches = _Stretches(functools.partial(self._stretches, prompt, call.prompt_ids, ids, mask))
        response: Any = _DecodedOnUse(functools.partial(self._response, prompt, call.prompt_ids, ids, stretches))
        return Text(prompt, response, stretches, self.decoder.delimiters)

    def reply(self, ids: Sequence[int], prompt: Sequence[str] = ()) -> str:
        """`prompt` is the text that the reply goes on from, in pieces."""
        if (known := self._replies.get(key := (id(ids), bool(prompt)))) is None:
            # Stored ids are not remembered, since few readers ask for them again and they take far more room than text.
            raw = self.decoder.decode_raw(ids.tail(0)) if isinstance(ids, LazyList) else self._raw_text((), ids)
            known = self._replies[key] = (ids, self.decoder.clean(prompt, raw))
        return known[1]

    def prompt(self, call: ModelCall) -> str:
        return "".join(self._prompt_pieces(call))

    def _prompt_pieces(self, call: ModelCall) -> list[str]:
        ids, replies = call.prompt_ids or [], [choice.token_ids for choice in call.choices if choice.token_ids]
        if ids and not self._recent:
            self._recent.append(_Prompt(ids, [len(ids)], pieces := [self.decoder.decode_task(ids)], replies))
            return pieces
        if self._recent and (extended := self._after_reply(ids, self._recent[-1])):
            self._recent[-1] = _Prompt(ids, *extended, replies)
            return extended[1]
        shared, earlier = 0, _NO_PROMPT
        for recent in reversed(self._recent):
            if (length := shared_length(ids, recent.ids)) > shared:
                shared, earlier = length, recent
            if shared == len(recent.ids):
                break
        kept = bisect_right(earlier.ends, shared)
        while kept and earlier.pieces[kept - 1].endswith(BROKEN):
            kept -= 1
        ends, pieces = earlier.ends[:kept], earlier.pieces[:kept]
        half = len(earlier.ids) // 2
        if shared < half:
            shared = self._reuse_after_change(ids, earlier, shared, ends, pieces)
        self._decode_rest(ids, earlier, shared, ends, pieces)
        if shared > half:
            self._recent = deque([recent for recent in self._recent if recent is not earlier], _RECENT_PROMPTS)
        self._recent.append(_Prompt(ids, ends, pieces, replies))
        return pieces

    def _decode_rest(
        self, ids: Sequence[int], earlier: _Prompt, shared: int, ends: list[int], pieces: list[str]
    ) -> None:
        """Adds what `pieces` lack. One ends where the prompt parts from the earlier one, or else after its reply."""
        count, start = len(ids), ends[-1] if ends else 0
        offset = max(0, start - CONTEXT_TOKENS) if self.decoder.needs_context else start
        rest, is_parting = ids[offset:], shared > start
        raw: dict[int, str] = {}
        for end in (shared if is_parting else shared + len(self._echo(earlier, rest, shared - offset)), count):
            if end > start:
                place = start - offset
                text = self._raw_text(rest[max(0, place - CONTEXT_TOKENS) : place], rest[place : end - offset])
                if end == count or not text.endswith(BROKEN):
                    raw[start := end] = text
        if is_parting:
            # The prompts may part within a secret, and then there must be no cut.
            clean = self.decoder.clean(pieces, whole := "".join(raw.values()))
            added = raw if clean == whole else {count: clean}
            ends += added
            pieces += added.values()
        else:
            for end, text in raw.items():
                ends.append(end)
                pieces.append(self.decoder.clean(pieces, text))

    def _after_reply(self, ids: Sequence[int], last: _Prompt) -> tuple[list[int], list[str]] | None:
        """The ends and the pieces of a prompt that is the last one, its reply and more. Only that much is unpacked."""
        if self.decoder.needs_context or not (last.pieces and last.replies and isinstance(ids, LazyList)):
            return None
        reply = last.replies[0]
        if not (
            isinstance(last.ids, LazyList) and isinstance(reply, LazyList) and ids.surely_continues(last.ids, reply)
        ):
            return None
        said, start = self.reply(reply, last.pieces), last.ends[-1] + len(reply)
        if start >= len(ids) or said.endswith(BROKEN) or last.pieces[-1].endswith(BROKEN):
            return None
        pieces = [*last.pieces, said]
        pieces.append(self.decoder.clean(pieces, self.decoder.decode_raw(ids.tail(start))))
        return [*last.ends, start, len(ids)], pieces

    def _reuse_after_change(
        self, ids: Sequence[int], earlier: _Prompt, shared: int, ends: list[int], pieces: list[str]
    ) -> int:
        """Where only the earlier prompt's beginning has changed, as with a turn counter, adds the pieces after it.

        Returns how many of the ids then have their text, or else `shared`.
        """
        first = bisect_right(earlier.ends, shared + _LONGEST_CHANGE)
        if first == len(earlier.ends):
            return shared
        # The comparison starts a little early, since the pieces that are kept were decoded after those ids.
        at = find_tail(ids, earlier.ids, earlier.ends[first] - CONTEXT_TOKENS)
        start = ends[-1] if ends else 0
        if at is None or at < start:
            return shared
        head = ids[: at + CONTEXT_TOKENS]
        changed = self.added(pieces, head[max(0, start - CONTEXT_TOKENS) : start], head[start:])
        if changed.endswith(BROKEN):
            return shared
        ends += [end + len(head) - earlier.ends[first] for end in earlier.ends[first:]]
        pieces += (changed, *earlier.pieces[first + 1 :])
        return ends[-1]

    def _response(
        self,
        prompt: _DecodedOnUse | None,
        prompt_ids: Sequence[int] | None,
        ids: Sequence[int],
        stretches: _Stretches | None,
    ) -> list[str]:
        if stretches:
            if pieces := self._gathered(prompt_ids or (), ids):
                return pieces
            texts = [text for _, text in stretches.plain()]
            if not any(text.endswith(BROKEN) for text in texts):
                return texts
        return [self.reply(ids, self._before(prompt, prompt_ids, ids))]

    def _before(self, prompt: _DecodedOnUse | None, prompt_ids: Sequence[int] | None, ids: Sequence[int]) -> list[str]:
        pieces = prompt.pieces() if prompt else []
        return [*pieces, space] if (space := self.decoder.dropped_space(prompt_ids, ids)) else pieces

    def _gathered(self, prompt: Sequence[int], ids: Sequence[int]) -> list[str] | None:
        """A loop's response from the pieces of its last call's prompt, if it begins with those."""
        if self.decoder.needs_context or not isinstance(ids, LazyList):
            return None
        for recent in self._recent:
            if len(prompt) in recent.ends and ids.begins_with_rest(recent.ids, prompt):
                rest = self.tail(ids, len(recent.ids) - len(prompt))
                echo = self._echo(recent, rest, 0)
                pieces = [*recent.pieces, self.reply(echo, recent.pieces) if echo else ""]
                pieces.append(self.added(pieces, (), rest[len(echo) :]))
                del pieces[: recent.ends.index(len(prompt)) + 1]
                return None if any(piece.endswith(BROKEN) for piece in pieces[:-1]) else pieces
        return None

    def _echo(self, prompt: _Prompt, ids: Sequence[int], start: int) -> Sequence[int]:
        """The prompt's reply, if the ids hold it at `start`, and else no ids."""
        return next((reply for reply in prompt.replies if ids[start : start + len(reply)] == reply[:]), ())

    def _stretches(
        self, prompt: _DecodedOnUse | None, prompt_ids: Sequence[int] | None, ids: Sequence[int], mask: Sequence[Any]
    ) -> list[tuple[bool, str]]:
        whole, stretches = ids[:], []
        pieces = self._before(prompt, prompt_ids, whole).copy()
        for is_set, start, end in mask_runs(mask):
            pieces.append(self.added(pieces, whole[max(0, start - CONTEXT_TOKENS) : start], whole[start:end]))
            stretches.append((is_set, pieces[-1]))
        return stretches

    def tail(self, ids: Sequence[int], start: int) -> Sequence[int]:
        """The ids from `start` on. Both the threads and the text ask for the end of a loop's response."""
        if self._tail[0] is not ids or self._tail[1] != start:
            self._tail = (ids, start, ids[start:])
        return self._tail[2]

    def added(self, earlier: Sequence[str], before: Sequence[int], ids: Sequence[int]) -> str:
        """The text that `ids` add to what precedes them, which is given both as text and by its last ids."""
        return self.decoder.clean(earlier, self._raw_text(before, ids))

    def _raw_text(self, before: Sequence[int], ids: Sequence[int]) -> str:
        # Hashing a few of the ids and comparing the rest is several times cheaper than hashing them all.
        key = (len(ids), *ids[:: len(ids) // 8 + 1], *(before[-CONTEXT_TOKENS:] if self.decoder.needs_context else ()))
        try:
            known = self._texts.get(key)
        except TypeError:
            # Something other than a number is among the ids.
            return self.decoder.decode_raw_after(before, ids)
        if known is None or (known[0] is not ids and known[0] != ids):
            self._make_room(len(ids))
            known = self._texts[key] = (ids, self.decoder.decode_raw_after(before, ids))
        return known[1]

    def _make_room(self, count: int) -> None:
        if self._remembered > _REMEMBERED_TOKENS:
            self._texts, self._replies, self._remembered = {}, {}, 0
        self._remembered += count


def whole_text(text: Text | None) -> Text | None:
    if text is None:
        return None
    return text._replace(prompt=plain(text.prompt), response=plain(text.response), stretches=plain(text.stretches))


def decode_text(inputs: Mapping[str, Any], outputs: object, decoder: TextDecoder) -> Text | None:
    """For a tokenizer that cannot be stored, with which the worker has to decode."""
    call = read_call(inputs, outputs)
    if (text := whole_text(decoder.lazy_text(call))) is None:
        return None
    replies = [choice.token_ids for choice in call.choices]
    spaces = [decoder.decoder.dropped_space(call.prompt_ids, ids) for ids in replies]
    others = [
        None if ids is None else decoder.reply(ids, [text.prompt or "", space])
        for ids, space in zip(replies[1:], spaces[1:], strict=True)
    ]
    return text._replace(other_choices=others or None, dropped_spaces=spaces if any(spaces) else None)


def has_token_ids(inputs: Mapping[str, Any], outputs: object) -> bool:
    call = read_call(inputs, outputs)
    return bool(call.prompt_ids or call.choice.token_ids)
