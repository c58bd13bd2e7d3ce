"""The arguments and options that several commands share."""

import sys
from pathlib import Path
from typing import Annotated, Any

import typer

from .._files import decode_user_text

MODEL_HELP = "A hub id or a folder."
Model = Annotated[str, typer.Argument(metavar="MODEL", help=MODEL_HELP)]
Prompt = Annotated[str, typer.Argument(metavar="PROMPT", help="The prompt, or - to read it in.")]
Raw = Annotated[bool, typer.Option("--raw", help="Continue the text, without the chat template.")]
System = Annotated[str | None, typer.Option(help="A system message.")]
Seed = Annotated[int | None, typer.Option(help="Fixes the output. Drawn if left out.")]
Temperature = Annotated[float | None, typer.Option(help="0 is greedy. Default: the model's.")]
TopP = Annotated[float | None, typer.Option(help="Default: the model's.")]
MaxTokens = Annotated[int | None, typer.Option(help="Default: the rest of the context.")]

Problems = Annotated[Path, typer.Argument(metavar="PROBLEMS", help="JSON Lines, JSON or CSV.")]
QuestionFields = Annotated[
    list[str] | None,
    typer.Option("--question-field", help="Default: such as question. Repeat it to join several."),
]
AnswerField = Annotated[str | None, typer.Option(help="Default: such as answer.")]
Instruction = Annotated[str, typer.Option(help="A line to add to every question.")]
Skip = Annotated[int, typer.Option(min=0, help="Leave out so many problems at the start.")]
Limit = Annotated[int | None, typer.Option(min=1, help="Use only so many problems.")]


def system_messages(system: str | None) -> list[dict[str, Any]]:
    return [] if system is None else [{"role": "system", "content": system}]


def read_prompt(prompt: str, raw: bool, system: str | None) -> str | list[dict[str, Any]]:
    if raw and system is not None:
        raise typer.BadParameter("--system needs the chat template, which --raw turns off")
    if prompt == "-":
        prompt = decode_user_text(sys.stdin.buffer.read(), "the prompt on standard input")
    if not (prompt or raw or system):
        raise typer.BadParameter("the prompt is empty")
    return prompt if raw else [*system_messages(system), {"role": "user", "content": prompt}]
