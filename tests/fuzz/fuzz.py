"""Atheris's entry, for the Python parser that FUZZ_TARGET names. scripts/fuzz runs it.

Any input may give the package's own error, and none may give another, hang or take much memory.
"""

import contextlib
import json
import os
import sys
from pathlib import Path

import atheris

import reasoning_core as rc
from reasoning_core._eval.layout import Layout
from reasoning_core._eval.problems import read_problems
from reasoning_core._tools.format import known_formats
from reasoning_core._tools.reader import CallReader

TEMPLATES = [one.template for _, one in sorted(known_formats().items())]
TYPES = {"a": "string", "b": "integer", "c": "array", "d": "object", "e": "number"}
TOOLS = {"f": {"properties": {name: {"type": kind} for name, kind in TYPES.items()}}}
SUFFIXES = [".json", ".jsonl", ".csv", ".txt"]


def read_calls(template, pieces, ends_turn):
    reader = CallReader(template, TOOLS)
    parts = [reader.read((piece, b"\1" * len(piece), False), False) for piece in pieces]
    parts.append(reader.read(("", b"", ends_turn), True))
    calls = json.dumps(
        [call.arguments for call in reader.calls], allow_nan=False, ensure_ascii=False
    )
    return "".join(content for content, _ in parts), calls.encode()


def tool_calls(first, second, rest):
    """However the text falls into pieces, it reads the same, and its calls are valid JSON."""
    template, text = TEMPLATES[first % len(TEMPLATES)], rest.decode(errors="replace")
    size, ends_turn = 1 + second // 2, second % 2 == 1
    pieces = [text[at : at + size] for at in range(0, len(text), size)]
    assert read_calls(template, pieces, ends_turn) == read_calls(template, [text], ends_turn)


def problem_files(first, second, rest):
    """Whatever is read can be written as JSON, since `eval` names a problem by that."""
    path = Path(os.environ["FUZZ_FOLDER"], "problems" + SUFFIXES[first % len(SUFFIXES)])
    path.write_bytes(rest)
    with contextlib.suppress(rc.ArgumentError):
        for problem in read_problems(path, Layout(needs_answer=second % 2 == 1)):
            assert problem.key


def value_head(first, second, rest):
    """Whatever is read can be written as JSON, since a saved tree holds its heads that way."""
    path = Path(os.environ["FUZZ_FOLDER"], "head.json")
    path.write_bytes(rest)
    with contextlib.suppress(rc.StorageError):
        head = rc.ValueHead(path, action="prune" if first % 2 else "land")
        json.dumps(head._to_json(), allow_nan=False)


def main():
    targets = {one.__name__: one for one in (tool_calls, problem_files, value_head)}
    target = targets[os.environ["FUZZ_TARGET"]]
    # instrument_imports() gives no coverage of an editable install.
    atheris.instrument_all()
    # An input's first two bytes choose the format and the settings.
    atheris.Setup(sys.argv, lambda data: target(*data[:2].ljust(2), data[2:]))
    atheris.Fuzz()


if __name__ == "__main__":
    main()
