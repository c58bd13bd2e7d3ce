"""Makes the grammar that holds a turn to valid calls, in the syntax of the model's family."""

import re

from .._errors import ArgumentError
from .._grammar import SPACE, json_rule
from .argument_grammar import ArgumentGrammar
from .lark import ANY_TEXT, Rules, SpecialTokens, without
from .scanner import TAG
from .syntax import Syntax, filled
from .toolset import Tool, Toolset

_NO_PARAMETERS = {"properties": {}, "additionalProperties": False}
_PLACEHOLDER = re.compile(r"\$(arguments|index|id)")
_NUMBERS = {"index": "/[0-9]{1,6}/", "id": "/[A-Za-z0-9]{9}/"}
_NO_BRACE = r"/[^{\s](?s:.*)/"


def grammar_of(
    tools: Toolset, syntax: Syntax, special: SpecialTokens, otherwise: str | None
) -> str:
    """If calls are optional, the answer may instead match `otherwise`, or else be any text."""
    try:
        return _CallGrammar(tools, syntax, special).source(otherwise)
    except RecursionError:
        raise ArgumentError("the tools' parameters refer to one another too deeply") from None


class _CallGrammar:
    def __init__(self, tools: Toolset, syntax: Syntax, special: SpecialTokens) -> None:
        self._tools = tools
        self._syntax = syntax
        self._rules = Rules(special)
        # The trigger is the tag at which free text turns into calls.
        tag = None if syntax.answer else TAG.match(syntax.begin or syntax.call[0])
        self._trigger = tag[0] if tag else ""

    def source(self, otherwise: str | None) -> str:
        rules, syntax = self._rules, self._syntax
        lead = f"({self._fixed(syntax.lead)})?" if syntax.lead else ""
        after_trigger = self._after_trigger()
        space = "" if syntax.answer else SPACE
        triggers = [self._trigger, *syntax.other_triggers]
        calls = (
            f"{space} {lead} {rules.rule(' | '.join(map(self._fixed, triggers)))} {after_trigger}"
        )
        if self._tools.is_required:
            return rules.source(calls)
        if syntax.preamble:
            before, after = map(self._fixed, syntax.preamble.split("$text"))
            calls = f"({lead} {before} {ANY_TEXT} {after})? {calls}"
        answer = f"{lead} {self._fixed(syntax.answer)}" if syntax.answer else ""
        if otherwise is not None:
            other = rules.rule(f"%lark {{\n{otherwise}\n}}")
            return rules.source(f"{calls} | {answer} {other}")
        text = " & ".join([ANY_TEXT, *map(without, syntax.other_openers)])
        if self._trigger:
            before = " | ".join(rules.through(trigger, text) for trigger in triggers)
            return rules.source(f"{rules.terminal(text)} | ({before}) {after_trigger}")
        # Without a trigger or a header, a call is an answer that starts with a brace.
        return rules.source(f"{calls} | {answer or SPACE} {ANY_TEXT if answer else _NO_BRACE}")

    def _after_trigger(self) -> str:
        """Returns a rule for a turn's calls, without the trigger that they start with."""
        syntax = self._syntax
        in_each = "" if syntax.begin else self._trigger
        forms = [form.removeprefix(in_each) for form in syntax.call]
        call = self._rules.rule(
            " | ".join(one for tool in self._tools.allowed for one in self._calls(tool, forms))
        )
        more = ""
        if self._tools.may_call_several and syntax.between is not None:
            gap = f"{self._fixed(syntax.between.strip())} {SPACE}"
            more = f"({gap} {self._fixed(in_each)} {call})*"
        begin = self._fixed(syntax.begin.removeprefix(self._trigger))
        return self._rules.rule(f"{begin} {call} {more} {self._fixed(syntax.end)} {SPACE}")

    def _calls(self, tool: Tool, forms: list[str]) -> list[str]:
        holes = _NUMBERS | {"arguments": self._arguments(tool)}
        return [
            " ".join(
                holes[part] if place % 2 else self._fixed(filled(part, name=tool.name))
                for place, part in enumerate(_PLACEHOLDER.split(form))
            )
            for form in forms
        ]

    def _arguments(self, tool: Tool) -> str:
        if self._syntax.parameter:
            return ArgumentGrammar(self._rules, self._syntax, tool).arguments()
        schema = {"type": "object"} | (tool.parameters or _NO_PARAMETERS)
        name = f"the parameters of {tool.name}"
        return self._rules.rule(json_rule(schema, lenient=not tool.is_strict, name=name))

    def _fixed(self, text: str) -> str:
        # Models vary the line breaks around JSON, where they carry no meaning.
        return self._rules.fixed(text, loose_lines=self._syntax.parameter is None)
