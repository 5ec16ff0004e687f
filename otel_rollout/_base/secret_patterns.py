"""Finds credentials in text, by the name before them or by their own shape.

This runs in the worker on everything that a model or a tool says. So each search starts with a literal character,
which the regular expression engine skips to quickly, and no stretch of text is examined more than a few times.
"""

from __future__ import annotations

import re
from collections.abc import Callable

from otel_rollout._base import secret_literals as literals
from otel_rollout._base.secret_assignments import Range, find_after_names, find_in_dockerfile
from otel_rollout._base.secret_names import letters
from otel_rollout._base.semconv import REDACTED

_NAMES_OF_PASSWORDS = ("", "p", "pw", "pwd", "pass", "passwd", "password", "passphrase", "secret", "token", "key")


def _starting_a_word(prefix: str) -> str:
    """A pattern for `prefix` where no letter or digit precedes it, other than the end of an escape such as `%20`."""
    before = (r"(?<![A-Za-z0-9]{})", r"(?<=\\[nrt]{})", r"(?<=[\d\[]m{})", r"(?<=%[\dA-F][\dA-F]{})")
    return f"{prefix}(?:{'|'.join(pattern.format(prefix) for pattern in before)})"


def _is_bearer_token(value: str) -> bool:
    return literals.looks_generated(value) or (not value[0].isdigit() and literals.is_issued_key(value))


def _is_url_password(value: str) -> bool:
    return not literals.is_placeholder(value) and letters(value) not in _NAMES_OF_PASSWORDS


def _is_key_body(value: str) -> bool:
    return literals.looks_generated(value) or value.startswith(REDACTED)


def _is_filled_in(value: str) -> bool:
    return not literals.is_template(value) and "EXAMPLE" not in value


def _is_flag_value(value: str) -> bool:
    return value[0] != "-" and literals.is_unquoted_credential("", value, in_code=False, in_shell=False)


class _Shape:
    """One form of credential. The secret is the pattern's group if it has one, and otherwise the whole match."""

    def __init__(self, pattern: str, check: Callable[[str], bool]) -> None:
        self._pattern, self._check = re.compile(pattern, re.ASCII), check

    def find(self, text: str) -> list[Range]:
        group = self._pattern.groups
        return [match.span(group) for match in self._pattern.finditer(text) if self._check(match[group])]


# Between a key's lines may stand the quotes of joined strings, a file viewer's line numbers, or a diff's minus signs.
_GAP = r"""(?:[\s"',]|\\{1,8}[nrt"]|(?<= )\+(?=[\s\\])|\d{1,7}(?:[\t:|→]|\\{1,8}t)|-(?=[\w+/]|-{5}END))"""
_KEY_LINE = r"(?:(?:[A-Za-z0-9+=]|\\?/){16,}|(?:\[REDACTED\])+[A-Za-z0-9+/=]*|(?:Proc-Type|DEK-Info): [\w,-]+)"
_PRIVATE_KEY = _Shape(
    rf"PRIVATE KEY(?: BLOCK)?-----{_GAP}{{0,80}}({_KEY_LINE}(?:{_GAP}{{1,80}}{_KEY_LINE})*"
    rf"(?:(?:{_GAP}{{1,80}}(?!{_GAP})[A-Za-z0-9+/=]{{1,15}}){{1,2}}(?={_GAP}{{0,80}}-----END))?)",
    _is_key_body,
)
_KEY_HEADER = re.compile(r"PRIVATE KEY(?: BLOCK)?-----")
# `grep` puts the file's name, and perhaps a number, before each line.
_LINE_FROM_GREP = re.compile(
    r'(?:\r?\n|(?:\\{1,8}r)?\\{1,8}n)[^\s"\\]{1,200}[:-](?<!--)'
    r'(?:(?:Proc-Type|DEK-Info): [\w,-]+|([A-Za-z0-9+/=]+))?(?![^\r\n"\\])'
)
_SHORTEST_FULL_KEY_LINE = 40
_URL_PASSWORD = _Shape(r"""://([^\s/:@"'\\]*):(?!\d+[?#,]|\1@)([^\s/@"'\\\]]+)@(?!sha\d+:)""", _is_url_password)
_BEARER_TOKEN = _Shape(r"(?i:bearer )(?<!-bearer )([\w.~+/-]{8,}=*)", _is_bearer_token)
_CLOUD_KEY = _Shape(r"A(?<![A-Za-z\d+/]A)(?:[KS]IA[A-Z\d]{16}|Iza[\w-]{35})(?![\w+/=-])", _is_filled_in)
_WEB_TOKEN = _Shape(r"eyJ(?<![A-Z\d_-]eyJ)[\w-]{10,400}\.eyJ[\w-]{10,}\.[\w-]{16,}", literals.is_issued_key)
_DASHED_KEY = _Shape(_starting_a_word("sk-") + r"[\w-]{20,}", literals.is_issued_key)
_CHAT_TOKEN = _Shape(r"x(?:ox[abps]|app)-\d[\w-]{20,}", literals.is_issued_key)
_UNDERSCORED_KEY = _Shape(
    "(?:" + _starting_a_word("hf_") + r"|gh[pousr]_|github_pat_\w{20,24}_|[rs]k_(?:live|test)_)[A-Za-z0-9]{24,}",
    _is_filled_in,
)
_FLAG = _Shape(
    r"--(?i:(?:[a-z\d]{1,20}[_-]){0,3}(?:(?:api|access|secret)[_-]?key|password|token|secret))"
    r" +(?:\\{0,7}[\"'])?([\w.~+/@!#%-]{6,})",
    _is_flag_value,
)

# These cheaper searches rule several shapes out at once.
# The first fails at once within a row of dashes, as in a table.
_AFTER_DASH = re.compile(r"-\w(?:(?<=--.)|(?:(?<=sk-.)|(?<=x(?:ox.|app)-.))[\w-]{19})", re.ASCII)
_AFTER_UNDERSCORE = re.compile(r"_[A-Za-z0-9]{24}")
_CAPITALS = re.compile(r"I(?:A[A-Z\d]{16}|za|VATE KEY)")


def find_credentials(text: str) -> list[Range]:
    """Where the text holds credentials, in no order. The ranges may overlap."""
    # Looking for one character is almost free, so each search stands behind a character that it needs.
    if ":" in text or "=" in text or ">" in text or "(" in text:
        lower = text.encode("ascii", "replace").lower()
        found, has_bearer = find_after_names(text, lower), lower.find(b"bearer ") >= 0
    else:
        found, has_bearer = [], "earer " in (text.lower() if "E" in text or "A" in text or "R" in text else text)
    if "V" in text and "ENV " in text:
        found += find_in_dockerfile(text)
    if "-" in text and _AFTER_DASH.search(text):
        found += _DASHED_KEY.find(text) + _CHAT_TOKEN.find(text) + _FLAG.find(text)
    if "_" in text and _AFTER_UNDERSCORE.search(text):
        found += _UNDERSCORED_KEY.find(text)
    if "@" in text:
        found += _URL_PASSWORD.find(text)
    if has_bearer:
        found += _BEARER_TOKEN.find(text)
    if "I" in text and _CAPITALS.search(text):
        found += _CLOUD_KEY.find(text) + _PRIVATE_KEY.find(text) + _key_lines_from_grep(text)
    if "J" in text and ".eyJ" in text:
        found += _WEB_TOKEN.find(text)
    return found


def _key_lines_from_grep(text: str) -> list[Range]:
    found: list[Range] = []
    for header in _KEY_HEADER.finditer(text):
        position, has_begun = header.end(), False
        while line := _LINE_FROM_GREP.match(text, position):
            position = line.end()
            if not line[1]:
                continue
            if has_begun := has_begun or literals.looks_generated(line[1]):
                found.append(line.span(1))
            if len(line[1]) < _SHORTEST_FULL_KEY_LINE:
                break
    return found
