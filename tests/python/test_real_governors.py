"""Markers, landings and probes, on the reasoning models of two publishers."""

import pytest
from checkpoints import REASONER

import reasoning_core as rc
from reasoning_core import search

pytestmark = pytest.mark.slow

QUESTION = "A baker has 3 trays of 12 rolls and sells 17. How many are left?"
# Granite thinks only if its template is asked to.
TEMPLATE_ARGUMENTS = {
    REASONER: {},
    "ibm-granite/granite-3.3-2b-instruct": {"thinking": True},
}


@pytest.fixture(scope="module", params=TEMPLATE_ARGUMENTS)
def ask(request):
    with rc.Generator(request.param, weights="int4", kv_cache="1GiB") as gen:
        arguments = TEMPLATE_ARGUMENTS[request.param]
        yield lambda **options: gen.chat(
            QUESTION, chat_template_kwargs=arguments, temperature=0, max_tokens=600, **options
        )


def check_answers(reply):
    assert reply.finish_reason == "eos"
    assert search.extract_answer(reply.text) == "19"
    assert not [tag for tag in ("think>", "response>") if tag in reply.reasoning + reply.text]


def test_a_budget_lands_with_an_answer_and_no_markers(ask):
    reply = ask(thinking=rc.Thinking(48))
    assert (reply.thinking_end, reply.usage.reasoning_tokens) == ("budget", 48)
    check_answers(reply)


def test_probes_land_the_thought_on_the_right_answer(ask):
    reply = ask(governors=[rc.AnswerProbe(every=24)])
    assert reply.governor == "answer_probe"
    check_answers(reply)
