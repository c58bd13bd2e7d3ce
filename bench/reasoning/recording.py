"""Has the model think, and asks it what it would answer part of the way through."""

from collections.abc import Sequence

import numpy as np
from records import Probe, Record

import reasoning_core as rc
from reasoning_core import search
from reasoning_core._eval.problems import Problem

MAX_TOKENS = 4096
CLOSER, STEP = "</think>", "\n\n"
HIDDEN_LAYER = 24


def think(
    gen: rc.Generator,
    problem: Problem,
    index: int = 0,
    governors: Sequence[rc.Governor] = (),
    is_cold: bool = False,
) -> Record:
    """Samples the path that a search would give this index, with the model's own settings.

    A cold run finds none of the other runs' pages, so that its time is its own.
    """
    options: rc.Options = {"max_tokens": MAX_TOKENS, "seed": 0, "index": index, "signals": True}
    options["cache_salt"] = "cold" if is_cold else None
    result = search.solve(gen, problem.messages, search.Vote(1), governors=governors, **options)
    node = result.path[-1]
    tokens = list(node.token_ids)
    start = 1  # The model writes the opening marker itself.
    end = start + node.usage.reasoning_tokens
    return Record(
        key=problem.key,
        index=index,
        prompt_ids=list(result.tree.root.token_ids),
        token_ids=tokens,
        thought_start=start,
        thought_end=end,
        step_ends=[at for at in range(start + 1, end) if STEP in gen.detokenize([tokens[at - 1]])],
        logprobs=list(node.logprobs),
        entropies=list(node.entropies),
        confidences=list(node.confidences),
        answer=result.answer,
        is_right=problem.accepts(result.answer),
        finish_reason=node.finish_reason,
    )


def probe(gen: rc.Generator, problem: Problem, record: Record, at: int) -> Probe:
    """Asks what `rc.AnswerProbe` would ask after `at` tokens."""
    default = rc.AnswerProbe()
    fed = gen.tokenize(CLOSER + str(default.cue), continuation=True)
    path = record.prompt_ids + record.token_ids[:at] + fed
    text, logprobs = "", []
    while text.count("}") <= text.count("{") and len(logprobs) < default.max_tokens:
        left = default.max_tokens - len(logprobs)
        piece = gen.generate(path, temperature=0, max_tokens=left, stop=["}", "\n"])
        path += piece.token_ids
        text += piece.raw_text
        logprobs += piece.logprobs
        if "}" not in piece.raw_text:
            break
    answer = text.rpartition("}")[0] if "}" in text else text
    return Probe(at, answer, logprobs, len(fed), problem.accepts(answer))


def hidden_states(gen: rc.Generator, record: Record) -> np.ndarray:
    """Returns the shape [step, hidden_size]."""
    prompt = len(record.prompt_ids)
    with gen.tree(record.prompt_ids + record.token_ids[: record.thought_end]) as tree:
        return np.array([tree.root.at(prompt + at).hidden(HIDDEN_LAYER) for at in record.step_ends])


def land(gen: rc.Generator, problem: Problem, record: Record, at: int) -> tuple[int, bool]:
    """Lands a recorded thought after `at` tokens. Returns the path's length, and if it is right."""
    # A budget of 0 gets no wrap-up, so the thought's last token is sampled again.
    path = record.prompt_ids + record.token_ids[: at - 1]
    options: rc.Options = {"max_tokens": MAX_TOKENS - at + 1, "seed": 0, "index": record.index}
    rest = gen.generate(path, thinking=rc.Thinking(1), **options)
    assert rest.token_ids[0] == record.token_ids[at - 1], "the record is of another arithmetic id"
    answer = search.extract_answer(rest.text) if rest.finish_reason == "eos" else None
    return at - 1 + len(rest.token_ids), problem.accepts(answer)
