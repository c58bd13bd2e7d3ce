"""Tells a chat template the request's `reasoning_effort`, in words that the template accepts."""

import functools
from typing import Any

import reasoning_core as rc

# gpt-oss knows low, medium and high. Qwen 3.8 has xhigh in place of high, and refuses other words.
_HIGH = ("high", "xhigh")
_NEAREST = {"medium": ("medium",), "high": _HIGH, "xhigh": _HIGH, "max": _HIGH}
_QUESTION = [{"role": "user", "content": "?"}]


class Efforts:
    def __init__(self, gen: rc.Generator) -> None:
        self._gen = gen
        self._accepts = functools.cache(self._try)

    def arguments(self, effort: str, thinks: object) -> dict[str, Any]:
        """Returns the template's arguments. Most read `enable_thinking`, and some `thinking`."""
        word = next(filter(self._accepts, _NEAREST.get(effort, ("low",))), None)
        switches = dict.fromkeys(("enable_thinking", "thinking"), thinks)
        return switches | ({"reasoning_effort": word} if word else {})

    def _try(self, word: str) -> bool:
        arguments = {"enable_thinking": True, "reasoning_effort": word}
        try:
            self._gen.tokenize(_QUESTION, chat_template_kwargs=arguments)
        except (rc.ArgumentError, rc.ModelError):
            return False
        return True
