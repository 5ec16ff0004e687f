"""Finds the tokenizer for a call, and stores it so that readers can decode in the worker's place."""

from __future__ import annotations

import functools
import hashlib
import json
import os
import sys
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import msgspec

from otel_rollout._base.config import ConfigError
from otel_rollout._base.forks import delaying_forks
from otel_rollout._base.guard import describe, reraise_interrupt
from otel_rollout.journal.tokenizer_files import TokenizerNotes, notes_name
from otel_rollout.trajectory.decoding import Decoder, decoder_from_json

_REMEMBERED_TOKENIZERS = 16
_RECHECK_SECONDS = 1.0


@dataclass(frozen=True)
class TokenizerFile:
    """A tokenizer that the user named by its path or its model."""

    content: bytes
    chat_template: Any = None
    bos_token: Any = None
    eos_token: Any = None


@dataclass
class KnownTokenizer:
    """A tokenizer that this process has met: either stored in the journal, or ready to decode here."""

    source: object
    """Held so that its `id` is not reused."""
    content_hash: str | None
    """Its name in the journal, where it is stored."""
    decoder: Decoder | None
    """Set only where it is not stored, so that the worker has to decode."""
    added_tokens: int
    checked_at: float


def load_tokenizer(name: str) -> TokenizerFile:
    try:
        content = (path := _find_tokenizer_json(name)).read_bytes()
        decoder_from_json(content)
    except Exception as error:
        raise ConfigError(
            f"The tokenizer {name!r} cannot be loaded ({describe(error)}). "
            "Name a tokenizer.json, a directory that holds one, or a Hugging Face model."
        ) from error
    try:
        config = json.loads(_read_beside(name, path, "tokenizer_config.json") or "{}")
        chat_template = _read_beside(name, path, "chat_template.jinja") or config.get("chat_template")
        return TokenizerFile(content, chat_template, config.get("bos_token"), config.get("eos_token"))
    except (ValueError, AttributeError):
        return TokenizerFile(content)


def _find_tokenizer_json(name: str) -> Path:
    path = Path(os.path.expanduser(name))
    if path.is_dir():
        return path / "tokenizer.json"
    if path.exists() or path.is_absolute() or name.startswith(".") or name.endswith(".json"):
        return path
    return _download(name, "tokenizer.json")


def _read_beside(name: str, tokenizer_json: Path, file_name: str) -> str | None:
    """A file that a model may or may not have beside its `tokenizer.json`."""
    path = tokenizer_json.with_name(file_name)
    try:
        is_local = path.exists() or os.path.exists(os.path.expanduser(name))
        return (path if is_local else _download(name, file_name)).read_text(encoding="utf-8-sig")
    except Exception:
        return None


def _download(model: str, file_name: str) -> Path:
    from huggingface_hub import hf_hub_download

    return Path(hf_hub_download(model, file_name))


class TokenizerStore:
    """Remembers the tokenizers in use, and stores each of them once."""

    def __init__(self, save: Callable[[str, bytes], bool] | None, *, redact_patterns: bool) -> None:
        """Without `save`, or where it returns False, decoding happens in the worker."""
        self._save, self._redact_patterns = save, redact_patterns
        self._known: dict[int, KnownTokenizer] = {}

    def forget(self) -> None:
        self._known.clear()

    def of_owner(self, owner: object) -> KnownTokenizer | None:
        try:
            tokenizer = getattr(owner, "tokenizer", None)
            return None if tokenizer is None else self.lookup(tokenizer)
        except Exception as error:
            reraise_interrupt(error)
            return None

    def lookup(self, tokenizer: Any) -> KnownTokenizer | None:
        known, now = self._known.get(id(tokenizer)), time.monotonic()
        if known is not None and now - known.checked_at < _RECHECK_SECONDS:
            return known
        fast = _fast_tokenizer(tokenizer)
        if not (fast or isinstance(tokenizer, TokenizerFile) or callable(getattr(tokenizer, "decode", None))):
            return None
        # Programs add special tokens after they have begun to use a tokenizer.
        added_tokens = _count_added_tokens(fast) if fast else 0
        if known is not None and known.added_tokens == added_tokens:
            known.checked_at = now
            return known
        if len(self._known) >= _REMEMBERED_TOKENIZERS:
            del self._known[next(iter(self._known))]
        known = self._known[id(tokenizer)] = KnownTokenizer(tokenizer, *self._store(tokenizer, fast), added_tokens, now)
        return known

    @delaying_forks()
    def _store(self, tokenizer: Any, fast: Any) -> tuple[str | None, Decoder | None]:
        delimiters = _learn_delimiters(tokenizer)
        if fast or isinstance(tokenizer, TokenizerFile):
            content = _as_json(fast) if fast else tokenizer.content
            notes = msgspec.json.encode(TokenizerNotes(delimiters, self._redact_patterns))
            content_hash = hashlib.sha256(content + notes).hexdigest()[:24]
            if self._save and self._save(notes_name(content_hash), notes) and self._save(content_hash, content):
                return content_hash, None
            decoder = decoder_from_json(content)
        else:
            decoder = Decoder(functools.partial(_decode, tokenizer))
        # These go into every span that the worker decodes, so the long list of control tokens is left out.
        decoder.delimiters, decoder.redact_patterns = delimiters, self._redact_patterns
        return None, decoder


def _learn_delimiters(tokenizer: Any) -> dict[str, Any] | None:
    """None where there is no chat template to learn from, or no Jinja. Readers then go by the known families."""
    try:
        source = getattr(tokenizer, "chat_template", None)
        if isinstance(source, list):
            source = {named["name"]: named["template"] for named in source}
        if not isinstance(source := source.get("default") if isinstance(source, dict) else source, str):
            return None
        from otel_rollout.trajectory.templates.learning import compile_template, learn

        # A processor keeps these on its tokenizer, and a configuration file may give each as an object.
        owner = getattr(tokenizer, "__dict__", {}).get("tokenizer", tokenizer)
        given = {name: getattr(owner, name, None) or "" for name in ("bos_token", "eos_token")}
        tokens = {name: str(token["content"] if isinstance(token, dict) else token) for name, token in given.items()}
        learnt: dict[str, Any] | None = msgspec.to_builtins(
            learn(compile_template(source, tokens), tokens["bos_token"])
        )
        return learnt
    except Exception as error:
        reraise_interrupt(error)
        return None


def _fast_tokenizer(tokenizer: Any) -> Any:
    """The object of the `tokenizers` library that this is, or that a transformers tokenizer or processor holds."""
    library = sys.modules.get("tokenizers")
    fast_types = tuple(filter(None, (getattr(library, name, None) for name in ("Tokenizer", "CompiledTokenizer"))))
    if type(tokenizer).__module__.startswith("transformers."):
        tokenizer = vars(tokenizer).get("tokenizer", tokenizer)
    candidate = tokenizer if isinstance(tokenizer, fast_types) else getattr(tokenizer, "backend_tokenizer", None)
    return candidate if isinstance(candidate, fast_types) else None


def _count_added_tokens(fast: Any) -> int:
    """Version 1 has no way to ask. Its tokenizers are compiled before use, and then cannot change."""
    return 0 if hasattr(fast, "compile") or not hasattr(fast, "to_str") else len(fast.get_added_tokens_decoder())


def _as_json(fast: Any) -> bytes:
    # A compiled tokenizer of version 1 gives its JSON only as the state that it pickles.
    content: bytes = fast.to_str().encode() if hasattr(fast, "to_str") else fast.__reduce__()[1][0]
    return content


def _decode(tokenizer: Any, ids: Sequence[int]) -> str:
    try:
        return str(tokenizer.decode(list(ids), skip_special_tokens=False))
    except TypeError:
        return str(tokenizer.decode(list(ids)))
