"""Builds a grammar in llguidance's Lark, in which fixed text may include special tokens."""

import json
import re
from collections.abc import Mapping

from .._grammar import SPACE
from .._tokenizer import any_of

ANY_TEXT = "/(?s:.*)/"
NOTHING = '""'


class SpecialTokens:
    """A model's special tokens. A grammar must name them by id, since it cannot spell them."""

    def __init__(self, ids: Mapping[bytes, int]) -> None:
        self.ids = {text.decode(errors="replace"): token for text, token in ids.items() if text}
        self.pattern = re.compile(f"({any_of(self.ids)})")


def quoted(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)


def without(text: str) -> str:
    """Returns a terminal for any text that does not contain `text`."""
    return f"~({ANY_TEXT} {quoted(text)} {ANY_TEXT})"


class Rules:
    """The rules of a grammar that is being built."""

    def __init__(self, special: SpecialTokens) -> None:
        self._special = special
        self._names: dict[tuple[str, str], str] = {}
        self._lines: list[str] = []
        self._count = 0

    def new_name(self) -> str:
        self._count += 1
        return f"r{self._count}"

    def define(self, name: str, body: str) -> None:
        self._lines.append(f"{name}: {body or NOTHING}")

    def rule(self, body: str, option: str = "") -> str:
        """Returns the name of a rule with this body, which is added unless it exists."""
        if (body, option) not in self._names:
            name = self._names[body, option] = self.new_name()
            self.define(name + option, body)
        return self._names[body, option]

    def terminal(self, body: str) -> str:
        if (body, "terminal") not in self._names:
            name = self._names[body, "terminal"] = self.new_name().upper()
            self.define(name, body)
        return self._names[body, "terminal"]

    def fixed(self, text: str, loose_lines: bool = False) -> str:
        """Returns a sequence for the text. With `loose_lines`, a line break is optional space."""
        parts = []
        for place, part in enumerate(self._special.pattern.split(text)):
            if place % 2:
                parts.append(f"<[{self._special.ids[part]}]>")
            else:
                lines = part.split("\n") if loose_lines else [part]
                parts.append(f" {SPACE} ".join(quoted(line) if line else "" for line in lines))
        return " ".join(filter(None, parts))

    def through(self, tag: str, text: str = ANY_TEXT) -> str:
        """Returns a sequence for the terminal `text`, up to and including the first `tag`."""
        if not self._special.pattern.search(tag):
            return self.rule(f"{self.terminal(text)} {quoted(tag)}", "[lazy]")
        return f"{self.terminal(text)} {self.fixed(tag)}"

    def source(self, start: str) -> str:
        return "\n".join([f"start: {start}", *self._lines])
