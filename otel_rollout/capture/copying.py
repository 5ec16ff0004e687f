"""Copies any value into a form that the journal can hold, without changing it and without raising."""

from __future__ import annotations

import itertools
import math
from typing import Any

import zstandard

from otel_rollout._base.guard import reraise_interrupt
from otel_rollout._base.jsontext import cut_text
from otel_rollout._base.semconv import REDACTED, mark
from otel_rollout.capture import pictures, shapes
from otel_rollout.capture.redaction_rules import RedactionRules
from otel_rollout.capture.repeats import LARGE_BYTES, NEW, REMEMBERED_NAMES, REMEMBERED_VALUES, Origin, Repeats
from otel_rollout.capture.shapes import Shape
from otel_rollout.journal import tape, values
from otel_rollout.journal.counters import Counters
from otel_rollout.journal.records import Captured
from otel_rollout.journal.values import Code

# Each limit applies to one argument, result or field on its own.
MAX_DEPTH = 100
MAX_ITEMS = 5_000_000
MAX_NUMBERS = 16_000_000
MAX_BYTES = 128 << 20
MAX_PICTURE_BYTES = 768 << 20
# An object of an unknown class may be a handle on the whole trainer, so we look only at its surface.
MAX_OPAQUE_ITEMS = 500
MAX_REPR_CHARACTERS = 10_000

_TAPED_NUMBERS = 32
_TAPED_ITEMS = 4
_TAPED_CHARACTERS = 128
_NUMBERS = frozenset((int, float, bool, type(None)))
_ITEM_FORMATS = dict(zip("b1 i1 u1 i2 u2 i4 u4 i8 u8 f2 f4 f8".split(), "?bBhHiIqQefd", strict=True))  # noqa: SIM905
"""From numpy's kind and size to the format character of `struct`."""


class ValueStore(Repeats):
    """What one rollout has captured so far. With `keeps_bulk` off it drops long text, bytes and pictures."""

    __slots__ = ("counters", "histories", "images", "keeps_bulk", "rules", "texts")

    def __init__(self, rules: RedactionRules, counters: Counters, lock: Any, *, keeps_bulk: bool = True) -> None:
        super().__init__(lock)
        self.rules, self.counters, self.keeps_bulk = rules, counters, keeps_bulk
        self.texts: dict[object, Captured] = {}
        """The captured form of each text. The key is a short text itself, and else its length and its hash."""
        self.histories: dict[str, list[tuple[object, Captured]]] = {}
        """The last list under each name: for each message, a copy to compare with and its captured form."""
        self.images: pictures.SeenImages | None = None

    def capture(self, value: object, origin: Origin = Origin.INPUT) -> Captured:
        return _Walk(self, origin).value(value, "", 0)

    def forget_places(self) -> None:
        super().forget_places()
        self.texts.clear()
        self.histories.clear()
        self.images = None


class _Walk:
    """The capture of one value, with what is left of its limits."""

    __slots__ = (
        *("bytes_left", "enclosing", "inside_list", "inside_opaque", "is_plain"),
        *("items_left", "origin", "picture_bytes_left", "store"),
    )

    def __init__(self, store: ValueStore, origin: Origin) -> None:
        self.store, self.origin = store, origin
        self.items_left, self.bytes_left, self.picture_bytes_left = MAX_ITEMS, MAX_BYTES, MAX_PICTURE_BYTES
        self.enclosing: set[int | None] = set()
        self.inside_list = self.inside_opaque = self.is_plain = False

    def value(self, value: Any, key: str, depth: int) -> Captured:
        kind = type(value)
        if kind is int:
            return value if -(2**63) <= value < 2**64 else values.big_integer(value)
        if value is None or kind is float or kind is bool:
            return value
        identity = None
        try:
            if kind is str or kind is bytes:
                return self._remembered(value, key)
            if id(value) in self.enclosing:
                self.is_plain = False
                return mark("cycle")
            self.enclosing.add(identity := id(value))
            if depth > MAX_DEPTH:
                return self._cut(f"cut below depth {MAX_DEPTH}")
            if kind is dict:
                return self._dict(value, depth) if value else {}
            if kind is list or kind is tuple:
                return self._list(value if kind is list else list(value), key, depth)
            self.is_plain = False
            return self._object(value, kind, key, depth)
        except BaseException as error:
            reraise_interrupt(error)
            return self._cut(f"unreadable {kind.__name__}, {type(error).__name__}")
        finally:
            self.enclosing.discard(identity)

    def _cut(self, reason: str) -> str:
        self.store.counters.values_cut += 1
        self.is_plain = False
        return mark(reason)

    def _remembered(self, value: Any, key: str) -> Captured:
        """Text or bytes. What the rollout has stored before counts toward no limit."""
        store, is_text = self.store, type(value) is str
        if not store.keeps_bulk and len(value) >= _TAPED_CHARACTERS:
            return None
        name = value if is_text and len(value) < LARGE_BYTES else (is_text, len(value), hash(value))
        if (captured := store.texts.get(name)) is None:
            cuts = store.counters.values_cut
            captured = self._text(value, key) if is_text else self._bytes(value, key)
            if len(store.texts) > REMEMBERED_VALUES:
                store.texts.clear()
            if cuts == store.counters.values_cut:
                store.texts[name] = captured
        return captured

    def _text(self, text: str, key: str) -> Captured:
        rules = self.store.rules
        picture = pictures.as_base64_picture(text) if len(text) >= _TAPED_CHARACTERS else None
        # The user's redactor sees every string, as it may be there to take pictures out.
        if picture and (rules.redactor is None or rules.clean(text) == text):
            return self._picture(Code.TEXT, tape.TEXT, picture)
        clean = rules.clean(text)
        if len(clean) < _TAPED_CHARACTERS and clean.isascii():
            return clean
        data = clean.encode(errors="surrogatepass")
        if len(data) > self.bytes_left:
            self._cut("cut")
            kept = max(_TAPED_CHARACTERS, len(clean) * self.bytes_left // len(data))
            data = cut_text(clean, kept).encode(errors="surrogatepass")
        return self._taped(Code.TEXT, tape.TEXT, data, key)

    def _bytes(self, data: bytes, key: str) -> Captured:
        try:
            text = data.decode()
        except UnicodeDecodeError:
            if len(data) >= _TAPED_CHARACTERS and data.startswith(pictures.FILE_STARTS):
                return self._picture(Code.BYTES, tape.BINARY, data)
        else:  # It is text, such as a subprocess's output.
            data = self.store.rules.clean(text).encode(errors="backslashreplace")
        kept = data[: max(self.bytes_left, _TAPED_CHARACTERS)]
        packed = self._taped(Code.BYTES, tape.BINARY, kept, key) if len(kept) >= _TAPED_CHARACTERS else kept
        return packed if len(kept) == len(data) else [packed, self._cut(f"cut {len(data) - len(kept):,} more bytes")]

    def _taped(self, code: Code, number: int, data: bytes, key: str, detail: object = None) -> Captured:
        self.bytes_left -= len(data)
        return values.reference(code, number, self.store.put(number, data, key, self.origin), detail)

    def _picture(self, code: Code, number: int, data: bytes, detail: object = None) -> Captured:
        if len(data) > self.picture_bytes_left:
            return self._cut(f"cut a picture of {len(data):,} bytes")
        self.picture_bytes_left -= len(data)
        return values.reference(code, number, self.store.put_picture(number, data), detail)

    def _dict(self, mapping: dict[Any, Any], depth: int) -> Captured:
        # We read a copy, because another thread may change the dict meanwhile.
        fits = len(mapping) <= self.items_left
        items = mapping.copy() if fits else dict(itertools.islice(mapping.items(), max(self.items_left, 0)))
        self.items_left -= len(items) + 1
        rules, texts, captured = self.store.rules, self.store.texts, {}
        is_top = depth == 0 and not self.inside_opaque
        for raw_key, item in items.items():
            name = raw_key if type(raw_key) is str else self._key_text(raw_key, mapping)
            key, is_secret = rules.keys.get(name) or rules.judge_key(name)
            while key in captured:
                key += "'"
            # The common cases come first, to spare a call for each.
            kind = type(item)
            if is_secret and rules.hides(key, item):
                captured[key] = REDACTED
            elif item is None or kind is float or kind is bool or (kind is int and -(2**63) <= item < 2**63):
                captured[key] = item
            elif kind is str and (known := texts.get(item)) is not None:
                captured[key] = known
            else:
                if is_top:
                    self.items_left, self.bytes_left, self.picture_bytes_left = MAX_ITEMS, MAX_BYTES, MAX_PICTURE_BYTES
                is_long = kind is list and len(item) >= _TAPED_NUMBERS and depth < MAX_DEPTH
                numbers = self._numbers(item, key) if is_long else None
                captured[key] = self.value(item, key, depth + 1) if numbers is None else numbers
        if not fits:
            captured[self._cut("cut")] = f"{len(mapping) - len(items):,} more keys"
        return captured

    def _key_text(self, key: Any, mapping: dict[Any, Any]) -> str:
        self.is_plain = False
        try:
            if isinstance(key, str):
                return str.__str__(key)
            text = key.decode(errors="backslashreplace") if isinstance(key, bytes) else str.__str__(str(key))
            return f"{text} ({type(key).__name__})" if text in mapping else text
        except BaseException as error:
            reraise_interrupt(error)
            return shapes.type_name(key)

    def _list(self, items: list[Any], key: str, depth: int) -> Captured:
        count = len(items)
        if count >= _TAPED_NUMBERS and (packed := self._numbers(items, key)) is not None:
            return packed
        if count == 2 and self.inside_list and type(name := items[0]) in (str, bytes) and len(name) < 64:
            # HTTP headers often come as pairs.
            name = name if type(name) is str else name.decode("latin-1")
            rules = self.store.rules
            if " " not in name and (rules.keys.get(name) or rules.judge_key(name))[1]:
                return [name, REDACTED]
        kept = items[: max(self.items_left, 0)]
        self.items_left -= len(kept) + 1
        # A history of messages grows like a prompt, so it goes on a tape too.
        is_history = not self.inside_list and count >= _TAPED_ITEMS and self.origin is not NEW
        was_inside, self.inside_list = self.inside_list, True
        try:
            # A request's few tool schemas repeat in the same way.
            if (is_history or (key == "tools" and not was_inside)) and kept and type(kept[0]) is dict:
                captured = self._messages(kept, key, depth)
            else:
                captured = [self.value(item, key, depth + 1) for item in kept]
        finally:
            self.inside_list = was_inside
        if len(kept) < count:
            captured.append(self._cut(f"cut {count - len(kept):,} more items"))
        elif count >= _TAPED_NUMBERS and (packed := self._numbers(captured, key)) is not None:
            return packed  # Such as a list of numpy scalars, which is plain now.
        if not is_history:
            return captured
        ranges = self.store.put(tape.ITEMS, values.pack_items(captured), key, self.origin)
        return values.reference(Code.LIST, tape.ITEMS, ranges, len(captured))

    def _messages(self, items: list[Any], key: str, depth: int) -> list[Captured]:
        """A message that equals the one in its place in the last call is not walked again."""
        histories, entries = self.store.histories, []
        for item, entry in zip(items, itertools.chain(histories.get(key, ()), itertools.repeat(None)), strict=False):
            try:
                is_same = entry is not None and entry[0] is not None and type(item) is dict and entry[0] == item
            except Exception as error:  # An array has taken the place of plain data.
                reraise_interrupt(error)
                is_same = False
            if entry is None or not is_same:
                self.is_plain = type(item) is dict and ("role" in item or "type" in item)
                captured = self.value(item, key, depth + 1)
                entry = (_plain_copy(item) if self.is_plain else None, captured)
            entries.append(entry)
        if key in histories or len(histories) < REMEMBERED_NAMES:
            histories[key] = entries
        return [captured for _, captured in entries]

    def _numbers(self, items: list[Any], key: str) -> Captured:
        """None unless the list is all plain numbers, and within the limits."""
        if (count := len(items)) > MAX_NUMBERS or 4 * count > self.bytes_left:
            return None
        try:
            if type(items[0]) not in _NUMBERS:
                return None
            packed = self.store.put_numbers(items, key, self.origin)
        except Exception as error:
            reraise_interrupt(error)
            return None
        self.bytes_left -= 4 * count
        return packed

    def _object(self, value: Any, kind: type, key: str, depth: int) -> Captured:
        shape, convert = shapes.reader_for(kind)
        if shape is Shape.PLAIN:
            if type(plain := convert(value)) is dict:
                return self._dict(plain, depth)
            return self.value(str(plain) if type(plain) is kind else plain, key, depth)
        if shape is Shape.IMAGE:
            return self._image(value) if self.store.keeps_bulk else None
        if shape is Shape.OPAQUE:
            return self._opaque(value, depth)
        if shape is Shape.TENSOR and value.is_nested:
            return self.value(shapes.tensor_on_host(value), key, depth)
        size, room = math.prod(value.shape), min(MAX_NUMBERS, max(self.bytes_left // 4, 1))
        if size > room:
            # We keep whole rows where we can, and cut before the tensor leaves its device.
            rows = room * len(value) // size
            kept = self._object(value[:rows] if rows else value[(0,) * (value.ndim - 1)][:room], kind, key, depth)
            return {"values": kept, "shape": list(value.shape), "rest": self._cut(f"cut, {size:,} numbers in all")}
        if shape is Shape.TENSOR:
            return self.value(shapes.tensor_on_host(value), key, depth)
        return self._array(value, key, depth)

    def _array(self, array: Any, key: str, depth: int) -> Captured:
        item_format = _ITEM_FORMATS.get(f"{array.dtype.kind}{array.dtype.itemsize}")
        if item_format is None or array.size < _TAPED_NUMBERS:
            return self.value(array.tolist(), "", depth)
        data = array.astype(array.dtype.newbyteorder("<"), copy=False).tobytes()
        return self._taped(Code.ARRAY, tape.BINARY, data, key, (item_format, tuple(array.shape)))

    def _image(self, image: Any) -> Captured:
        seen = self.store.images = self.store.images or pictures.SeenImages()
        if self.inside_list and (captured := seen.find(image)) is not None:
            return captured
        width, height = image.size
        if not 0 < width * height * 4 <= MAX_BYTES:
            return self._cut(f"cut an image of {width} by {height} pixels")
        plain = pictures.decoded_copy(image, MAX_BYTES) if pictures.is_lazy(image) else image
        if plain.mode not in values.PNG_COLOUR_TYPES:
            plain = plain.convert("RGBA" if "A" in plain.mode or "transparency" in plain.info else "RGB")
        # We compress now and not with the frame, so that neither we nor a reader hold all the pixels at once.
        packed = zstandard.compress(plain.tobytes(), 1)
        captured = self._picture(Code.PACKED_IMAGE, tape.BINARY, packed, (plain.mode, *plain.size))
        if type(captured) is not str:
            seen.add(image, captured)
        return captured

    def _opaque(self, value: object, depth: int) -> Captured:
        attributes = shapes.public_attributes(value)
        if not attributes:
            has_own_repr = type(value).__repr__ is not object.__repr__
            text = repr(value) if has_own_repr else shapes.type_name(value)
            if len(shown := cut_text(text, MAX_REPR_CHARACTERS)) < len(text):
                self.store.counters.values_cut += 1
            return self._remembered(str.__str__(shown), "")
        if shapes.is_model_reply(attributes):
            return self._dict(attributes, depth)
        if self.inside_opaque:
            return shapes.type_name(value)
        outer_items = self.items_left
        self.inside_opaque, self.items_left = True, min(outer_items, MAX_OPAQUE_ITEMS)
        try:
            return self._dict(attributes, depth)
        finally:
            self.inside_opaque, self.items_left = False, outer_items - len(attributes)


def _plain_copy(value: Any) -> Any:
    """A copy of plain data that shares its text, which makes comparing with it quick."""
    if type(value) is dict:
        return {key: _plain_copy(item) for key, item in value.copy().items()}
    return type(value)(map(_plain_copy, value)) if type(value) in (list, tuple) else value
