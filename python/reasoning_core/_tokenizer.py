"""Turns text into token ids. The core does the reverse."""

import base64
import itertools
import json
import re
from collections.abc import Callable, Iterable
from functools import cached_property
from pathlib import Path
from typing import Any, Protocol

from ._errors import ModelError
from ._files import read_json, read_text

_Encode = Callable[[str, bool], list[int]]
# Appending this protocol buffer to a SentencePiece model merges these settings into the model:
# normalizer_spec { add_dummy_prefix: false, remove_extra_whitespaces: false }
_KEEP_SPACES = b"\x1a\x04\x18\x00\x20\x00"
# A tiktoken file lacks the pattern that cuts a text into words. A checkpoint has it only in its own
# Python code, which is never run. So this is the pattern of Kimi, the family that uses such a file.
_LEAD = r"[^\r\n\p{L}\p{N}]?"
_UPPER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}&&[^\p{Han}]]"
_LOWER = r"[\p{Ll}\p{Lm}\p{Lo}\p{M}&&[^\p{Han}]]"
_ENDING = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)?"
_KIMI_WORDS = (
    rf"\p{{Han}}+|{_LEAD}{_UPPER}*{_LOWER}+{_ENDING}|{_LEAD}{_UPPER}+{_LOWER}*{_ENDING}"
    r"|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
_KIMI_MODULES = ("tokenization_kimi.", "tokenization_moonshot.")
# Kimi cuts a run of spaces, or of other characters, at this length. tiktoken fails on huge runs.
_LONGEST_RUN = 25_000


class Tokenizer(Protocol):
    def encode_prompt(self, text: str) -> list[int]:
        """Encodes a raw prompt, with one beginning-of-sequence token if the model uses one."""

    def encode_rendered(self, text: str) -> list[int]:
        """Encodes a chat template's output, which already has its special tokens."""

    def encode_continuation(self, text: str) -> list[int]:
        """Encodes text in the middle of a path, with no token or space put before it."""

    def encode_plain(self, text: str) -> list[int]:
        """Encodes as `encode_continuation` does, but treats added tokens as ordinary text."""

    def added_tokens(self) -> dict[str, bool]:
        """Returns the text of each added token, mapped to whether that token is special."""


def load(folder: Path, config: dict[str, Any]) -> Tokenizer:
    if (folder / "tokenizer.json").exists():
        return _JsonTokenizer(folder / "tokenizer.json", config)
    if (folder / "tokenizer.model").exists():
        return _SentencePieceTokenizer(folder, config)
    return _TiktokenTokenizer(folder, config)


def any_of(tokens: Iterable[str]) -> str:
    """Returns a pattern that matches the longest token that fits, or nothing if there are none."""
    return "|".join(map(re.escape, sorted(tokens, key=len, reverse=True))) or "(?!)"


def _with_one_bos(ids: list[int], bos: int | None, required: bool) -> list[int]:
    if bos is None:
        return ids
    if ids[:2] == [bos, bos]:
        return ids[1:]
    return [bos, *ids] if required and ids[:1] != [bos] else ids


def _drop_leading_space(step: Any) -> bool:
    """Edits a normalizer or pre-tokenizer so that it adds no space. Returns whether it had to."""
    if isinstance(step, list):
        kept = [inner for inner in step if inner.get("type") != "Prepend"]
        changes = [len(kept) < len(step), *map(_drop_leading_space, kept)]
        step[:] = kept
        return any(changes)
    if step.get("type") == "Sequence":
        return _drop_leading_space(step.get("normalizers") or step.get("pretokenizers") or [])
    if step.get("type") == "Metaspace":
        step.pop("add_prefix_space", None)
        step["prepend_scheme"] = "never"
        return True
    if step.get("add_prefix_space"):
        step["add_prefix_space"] = False
        return True
    return False


class _JsonTokenizer:
    def __init__(self, path: Path, config: dict[str, Any]) -> None:
        self._path = path
        self._source = read_text(path)
        self._encode = self._compile(self._source)
        bos = config.get("bos_token")
        bos_ids = self._encode(bos, False) if isinstance(bos, str) else []
        self._bos = bos_ids[0] if len(bos_ids) == 1 else None
        self._adds_bos = config.get("add_bos_token") is True

    def _compile(self, source: str) -> _Encode:
        import tokenizers

        try:
            tokenizer = tokenizers.Tokenizer.from_str(source)
            # Releases of tokenizers from 1.0 on have this method.
            if hasattr(tokenizer, "compile"):
                tokenizer.padding = tokenizer.truncation = None
                encode = tokenizer.compile().encode_batch
            else:
                tokenizer.no_padding()
                tokenizer.no_truncation()
                # Unlike encode(), this method releases the GIL.
                encode = tokenizer.encode_batch_fast
        except Exception as error:  # The library raises nothing more specific.
            raise ModelError(f"cannot load {self._path}: {error}") from None
        return lambda text, special: list(encode([text], add_special_tokens=special)[0].ids)

    def _settings_without_space(self) -> tuple[dict[str, Any], bool]:
        """Returns settings that put no space before a text, and whether the original ones did."""
        settings = json.loads(self._source)
        normalizers = [settings["normalizer"]] if settings.get("normalizer") else []
        changes = [
            _drop_leading_space(normalizers),
            _drop_leading_space(settings.get("pre_tokenizer") or {}),
        ]
        settings["normalizer"] = normalizers[0] if normalizers else None
        return settings, any(changes)

    @cached_property
    def _encode_without_space(self) -> _Encode:
        settings, changed = self._settings_without_space()
        return self._compile(json.dumps(settings)) if changed else self._encode

    @cached_property
    def _encode_without_added(self) -> _Encode:
        settings, _ = self._settings_without_space()
        return self._compile(json.dumps(settings | {"added_tokens": [], "post_processor": None}))

    def encode_prompt(self, text: str) -> list[int]:
        return _with_one_bos(self._encode(text, True), self._bos, self._adds_bos)

    def encode_rendered(self, text: str) -> list[int]:
        return self._encode(text, False)

    def encode_continuation(self, text: str) -> list[int]:
        return self._encode_without_space(text, False)

    def encode_plain(self, text: str) -> list[int]:
        return self._encode_without_added(text, False)

    def added_tokens(self) -> dict[str, bool]:
        listed = json.loads(self._source).get("added_tokens") or []
        return {token["content"]: bool(token.get("special")) for token in listed}


class _SentencePieceTokenizer:
    def __init__(self, folder: Path, config: dict[str, Any]) -> None:
        import sentencepiece

        path = folder / "tokenizer.model"
        try:
            model = path.read_bytes()
            self._first = sentencepiece.SentencePieceProcessor(model_proto=model)
            self._later = sentencepiece.SentencePieceProcessor(model_proto=model + _KEEP_SPACES)
        except (OSError, RuntimeError) as error:
            raise ModelError(f"cannot load {path}: {error}") from None
        self._legacy = config.get("legacy") is True
        self._added = self._find_added_tokens(folder, config)
        listed = config.get("added_tokens_decoder", {}).values()
        self._ordinary = {entry["content"] for entry in listed if not entry.get("special")}
        self._splitter = re.compile(f"({any_of(filter(None, self._added))})")
        own_bos = self._first.bos_id() if self._first.bos_id() >= 0 else None
        self._bos = self._added.get(str(config.get("bos_token")), own_bos)
        self._adds_bos = config.get("add_bos_token") is not False

    def _find_added_tokens(self, folder: Path, config: dict[str, Any]) -> dict[str, int]:
        """Returns the ids of the tokens that SentencePiece never finds in text by itself."""
        model = self._first
        added = {
            model.id_to_piece(token): token
            for token in range(model.get_piece_size())
            if model.is_control(token) or model.is_unknown(token)
        }
        added.update(read_json(folder / "added_tokens.json"))
        for token, entry in config.get("added_tokens_decoder", {}).items():
            added[entry["content"]] = int(token)
        return added

    def _encode(self, text: str, starts_text: bool) -> list[int]:
        ids: list[int] = []
        for place, part in enumerate(self._splitter.split(text)):
            if place % 2:
                ids.append(self._added[part])
            else:
                spaced = starts_text and (place == 0 or self._legacy)
                ids += (self._first if spaced else self._later).encode(part)
        return ids

    def encode_prompt(self, text: str) -> list[int]:
        return _with_one_bos(self._encode(text, True), self._bos, self._adds_bos)

    def encode_rendered(self, text: str) -> list[int]:
        return self._encode(text, True)

    def encode_continuation(self, text: str) -> list[int]:
        return self._encode(text, False)

    def encode_plain(self, text: str) -> list[int]:
        return list(self._later.encode(text))

    def added_tokens(self) -> dict[str, bool]:
        return {token: token not in self._ordinary for token in self._added}


def _cut_long_runs(text: str) -> list[str]:
    cuts = [0]
    if len(text) > _LONGEST_RUN:
        for run in re.finditer(r"\s+|\S+", text):
            cuts += range(run.start() + _LONGEST_RUN, run.end(), _LONGEST_RUN)
    return [text[start:end] for start, end in itertools.pairwise([*cuts, len(text)])]


class _TiktokenTokenizer:
    def __init__(self, folder: Path, config: dict[str, Any]) -> None:
        import tiktoken

        path = folder / "tiktoken.model"
        code = str(config.get("auto_map") or _KIMI_MODULES)
        if not any(module in code for module in _KIMI_MODULES):
            raise ModelError(
                f"{path} belongs to {code}, and only Kimi's tiktoken files are read. A "
                "checkpoint's own code is never run, so convert the tokenizer to a tokenizer.json."
            )
        listed = config.get("added_tokens_decoder", {})
        self._added = read_json(folder / "added_tokens.json")
        self._added |= {entry["content"]: int(token) for token, entry in listed.items()}
        self._special = {entry["content"] for entry in listed.values() if entry.get("special")}
        # tiktoken's own reader keeps a copy of each file by its path, which could be out of date.
        words = read_text(path).split()
        try:
            ranks = dict(zip(map(base64.b64decode, words[::2]), map(int, words[1::2]), strict=True))
            if len(set(ranks.values())) < len(ranks) or not all(
                bytes([b]) in ranks for b in range(256)
            ):
                raise ValueError("it repeats an id, or lacks a token for some byte")
            self._encoding = tiktoken.Encoding(
                path.name, pat_str=_KIMI_WORDS, mergeable_ranks=ranks, special_tokens=self._added
            )
        except ValueError as error:
            raise ModelError(f"cannot load {path}: {error}") from None
        self._bos = self._added.get(str(config.get("bos_token")))
        self._adds_bos = config.get("add_bos_token") is True

    def encode_prompt(self, text: str) -> list[int]:
        return _with_one_bos(self.encode_rendered(text), self._bos, self._adds_bos)

    def encode_rendered(self, text: str) -> list[int]:
        pieces = _cut_long_runs(text)
        return [
            token
            for piece in pieces
            for token in self._encoding.encode(piece, allowed_special="all")
        ]

    def encode_continuation(self, text: str) -> list[int]:
        return self.encode_rendered(text)

    def encode_plain(self, text: str) -> list[int]:
        pieces = _cut_long_runs(text)
        return [token for piece in pieces for token in self._encoding.encode_ordinary(piece)]

    def added_tokens(self) -> dict[str, bool]:
        return {token: token in self._special for token in self._added}
