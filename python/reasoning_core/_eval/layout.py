"""Finds which fields of a file hold the questions and the answers."""

import dataclasses
import re
from collections.abc import Collection, Mapping, Sequence

from .._errors import ArgumentError

_QUESTIONS = ("question", "problem", "prompt", "input", "query", "messages")
# These fields are put before the question, unless the user names the question's fields.
_CONTEXTS = ("instruction", "body", "context", "passage")
_ANSWERS = (
    *("answer", "final_answer", "gold", "target", "label", "ground_truth", "solution"),
    *("correct_answer", "answer_key", "answerkey", "answer_index", "output", "response"),
)


def field_name(key: object) -> str:
    """Normalises a field's name, so that "Final Answer" and "final_answer" are the same field."""
    return re.sub(r"[\s-]+", "_", str(key).strip().casefold())


@dataclasses.dataclass(frozen=True)
class Layout:
    """Describes a file's fields.

    Those that the user did not name are found by their usual names.
    """

    question_fields: Sequence[str] = ()
    answer_field: str | None = None
    instruction: str = ""
    needs_answer: bool = True
    has_choices: bool = True
    """If this is false, no field is read as the choices of a multiple-choice question."""

    def questions(self, names: Collection[str]) -> list[str]:
        """Returns those of `names` that make up the question, in order."""
        if self.question_fields:
            wanted = list(map(field_name, self.question_fields))
            return wanted if set(wanted) <= set(names) else []
        # A file of prompts that has both a prompt and a question means the prompt.
        usual = _QUESTIONS if self.needs_answer else ("prompt", *_QUESTIONS)
        found = [name for name in usual if name in names][:1]
        if "input" in names and found != ["input"] and found != ["messages"]:
            found.insert(0, "input")
        contexts = [name for name in _CONTEXTS if name in names]
        return contexts + found if found or "instruction" in names else []

    def answer(self, names: Collection[str]) -> str | None:
        """Returns the name of the answer's field, if `names` has one."""
        wanted = [field_name(self.answer_field)] if self.answer_field else _ANSWERS
        return next((name for name in wanted if name in names), None)

    def answer_in(self, fields: Mapping[str, object]) -> object:
        """Returns the value of a row's answer field, or None if the row has no such field."""
        name = self.answer(fields)
        return fields[name] if name else None

    def fits(self, names: Collection[str]) -> bool:
        return bool(self.questions(names) and (self.answer(names) or not self.needs_answer))

    def missing_fields(self, where: str, names: Sequence[str]) -> ArgumentError:
        found = ", ".join(names[:12])
        if not self.needs_answer:
            return ArgumentError(f"{where} has no prompt. Give --field one of: {found}")
        return ArgumentError(
            f"{where} lacks a question or an answer. It has: {found}. "
            "Name the fields with --question-field and --answer-field."
        )
