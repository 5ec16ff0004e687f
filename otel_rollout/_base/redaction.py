"""Takes secrets out of text: the values of this process's secret variables, and whatever looks like a credential."""

from __future__ import annotations

import json
import os
import re
from collections.abc import Iterator, Mapping, Sequence
from urllib.parse import quote, unquote

from otel_rollout._base.secret_assignments import Range
from otel_rollout._base.secret_literals import is_placeholder, looks_generated
from otel_rollout._base.secret_names import is_secret_key
from otel_rollout._base.secret_patterns import find_credentials
from otel_rollout._base.semconv import REDACTED

__all__ = [
    "is_secret_key",
    "own_secrets",
    "rest_of_secret",
    "scrub",
    "scrub_after",
    "scrub_message",
    "secret_ranges",
    "secret_values",
]

_SHORTEST_SECRET_TEXT = 8
_SHORTEST_CREDENTIAL = 6
_URL_PASSWORD = re.compile(r"://[^\s/:@]*:([^\s/@]+)@")
# Values such as `postgres`, `not-needed` and `application/json` occur in ordinary text too.
_ORDINARY_VALUE = re.compile(r"[A-Z]?[a-z]{1,15}(?:[ _/-][a-z]{1,15}){0,2}|[A-Z_]{1,15}|[\d.]{1,11}|<.*>")
_REST_OF_SECRET = re.compile(r"[\w-]*(?:\.[\w-]{16,}){1,2}|[\w+/~-]+(?![\w+/~=:-])|[\w+/~-]+=+(?![\w\"'/=])", re.ASCII)
# On each side of a seam this many characters are searched, and the rest of the word that they end in.
_NEAR_SEAM, _LONGEST_WORD = 80, 2000


def secret_values(env: Mapping[str, str]) -> list[str]:
    """The credentials among environment variables, longest first."""
    found = {value.strip() for name, text in env.items() for value in _credentials_in(name.upper(), text)}
    return sorted((value for value in found if len(value) >= _SHORTEST_CREDENTIAL), key=len, reverse=True)


def _credentials_in(name: str, value: str) -> Iterator[str]:
    if name.endswith("_HEADERS"):
        for pair in value.split(","):
            header, _, content = unquote(pair).partition("=")
            if is_secret_key(header) or looks_generated(content):
                yield from (content, content.strip().rpartition(" ")[2])
    elif is_secret_key(name) or name.endswith(("_TOKEN", "_PASS", "_PWD")):
        yield value
    elif name.endswith("_KEY") and looks_generated(value):
        # Python's container images set GPG_KEY to a public fingerprint.
        yield from () if "PUBLI" in name or name == "GPG_KEY" else (value,)
    else:
        yield from _URL_PASSWORD.findall(value)


class _OwnSecrets:
    """This process's secret values, in each spelling that output may give them. It follows changes to `os.environ`."""

    def __init__(self) -> None:
        self._seen: object = None
        self._spellings: tuple[str, ...] = ()

    def current(self) -> tuple[str, ...]:
        # Comparing the dict behind `os.environ` takes a microsecond. Its public methods decode every entry.
        variables = getattr(os.environ, "_data", os.environ)
        if variables != self._seen:
            seen = dict(variables)
            values = [value for value in secret_values(_environment(seen)) if _is_distinctive(value)]
            self._spellings, self._seen = tuple({each for value in values for each in _spellings(value)}), seen
        return self._spellings


def _spellings(value: str) -> tuple[str, ...]:
    """As it is, in JSON, in JSON within JSON, and in a URL."""
    in_json = json.dumps(value)[1:-1]
    return value, in_json, json.dumps(in_json)[1:-1], quote(value, safe="", errors="replace")


def _environment(variables: Mapping[str | bytes, str | bytes]) -> dict[str, str]:
    return {os.fsdecode(name): os.fsdecode(value) for name, value in variables.items()}


def _is_distinctive(value: str) -> bool:
    return len(value) >= _SHORTEST_SECRET_TEXT and not _ORDINARY_VALUE.fullmatch(value) and not is_placeholder(value)


own_secrets = _OwnSecrets().current


def secret_ranges(text: str, patterns: bool = True) -> list[Range]:
    """The start and end of each secret in the text, in order. Without `patterns`, only this process's own count."""
    found = find_credentials(text) if patterns else []
    for secret in own_secrets():
        end = 0
        while (start := text.find(secret, end)) >= 0:
            end = start + len(secret)
            found.append((start, end))
    return found if len(found) < 2 else _merged(found)


def _merged(found: list[Range]) -> list[Range]:
    merged: list[Range] = []
    for start, end in sorted(found):
        if merged and start < merged[-1][1]:
            merged[-1] = (merged[-1][0], max(end, merged[-1][1]))
        else:
            merged.append((start, end))
    return merged


def scrub(text: str, patterns: bool = True) -> str:
    """The text with `[REDACTED]` in place of each secret."""
    if len(text) < _SHORTEST_SECRET_TEXT or not (ranges := secret_ranges(text, patterns)):
        return text
    return _without(text, ranges)


def scrub_after(earlier: Sequence[str], text: str, patterns: bool) -> str:
    """As `scrub`, for a text that goes on from scrubbed ones. It also loses the rest of a secret that those began.

    The earlier texts may have been shown already, so they stay as they are.
    """
    before = ""
    for piece in reversed(earlier):
        before = piece[-_LONGEST_WORD:] + before
        if (start := before.rfind(" ", 0, -_NEAR_SEAM) + 1) or len(before) >= _LONGEST_WORD:
            before = before[start:]
            break
    near, is_marked = text.find(" ", _NEAR_SEAM, _LONGEST_WORD), before.endswith(REDACTED)
    # One search shows that both the seam and the text by itself are clean, as nearly all are.
    if near > 0 and not (is_marked or secret_ranges(f"{before}{text[:near]}\n{text}", patterns)):
        return text
    text, seam = scrub(text, patterns), len(before)
    # A space at the start stays, since some tokenizers decode the same text both with it and without.
    first = len(text) - len(text.lstrip(" "))
    found = secret_ranges(before + text, patterns) if before else []
    ranges = [(max(first, start - seam), end - seam) for start, end in found if end - seam > first]
    if is_marked and patterns and (rest_end := rest_of_secret(text, 0)):
        ranges = _merged([(0, rest_end), *ranges])
    return _without(text, ranges)


def rest_of_secret(text: str, position: int) -> int | None:
    """Where a secret ends that was cut at `position`, after enough of it to be recognised. None if a word follows."""
    rest = _REST_OF_SECRET.match(text, position)
    return rest.end() if rest and not (rest[0].isalpha() and rest[0][1:].islower()) else None


def _without(text: str, ranges: list[Range]) -> str:
    kept, position = [], 0
    for start, end in ranges:
        kept.append(text[position:start])
        position = end
    return REDACTED.join([*kept, text[position:]])


def scrub_message(text: str, env: Mapping[str, str]) -> str:
    """For errors and logs, where a server may echo any credential or header of `env`, however short or ordinary."""
    headers = (pair for name, value in env.items() if name.endswith("_HEADERS") for pair in value.split(","))
    values = {*secret_values(env), *(unquote(pair.partition("=")[2]).strip() for pair in headers)}
    for secret in sorted(values, key=len, reverse=True):
        if len(secret) >= _SHORTEST_CREDENTIAL:
            text = text.replace(secret, REDACTED)
    return scrub(text)
