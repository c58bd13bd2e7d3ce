import contextlib
import os
import pty
import re
import subprocess
import sys

import pytest
from checkpoints import SMOLLM, WRAP_UP, save_reciter

COMMAND = [sys.executable, "-m", "reasoning_core"]


def cli(*arguments, stdin=""):
    return subprocess.run(
        [*COMMAND, *map(str, arguments)], input=stdin, capture_output=True, text=True
    )


def on_terminal(*command):
    ours, theirs = pty.openpty()
    environment = os.environ | {"TERM": "xterm", "COLUMNS": "100", "LINES": "40"}
    with subprocess.Popen(
        command, stdin=theirs, stdout=theirs, stderr=theirs, env=environment
    ) as child:
        os.close(theirs)
        shown = b""
        with contextlib.suppress(OSError):  # How Linux ends a terminal's output.
            while True:
                shown += os.read(ours, 65536)
    os.close(ours)
    assert child.returncode == 0, shown
    return shown.decode()


@pytest.fixture(scope="module")
def reciter(tmp_path_factory):
    pieces = ["<think>", "hm\n\n", "so", "</think>", "[red]one\x1b[2J", "\n\ntwo"]
    return save_reciter(tmp_path_factory.mktemp("reciter"), pieces)


def test_generate(reciter):
    done = cli("generate", reciter, "-", "--stop", "two", stdin="question")
    assert done.stdout == "[red]one\x1b[2J\n\n\n"
    assert "hm" in done.stderr
    assert "6 tokens" in done.stderr


def test_generate_takes_a_budget_and_governors(reciter):
    done = cli("generate", reciter, "?", "--thinking-budget", 1, "--governor", "loop:window=64")
    assert done.stderr.startswith("hm\n\n" + WRAP_UP)
    assert "governor budget" in done.stderr


def test_chat_keeps_its_history(smollm):
    lines = "My name is Zorblax. Say hello.\nWhat is my name?\n"
    done = cli("chat", SMOLLM, "--temperature", 0, "--max-tokens", 24, stdin=lines)
    messages = []
    for line in lines.splitlines():
        messages.append({"role": "user", "content": line})
        answer = smollm.chat(messages, temperature=0, max_tokens=24).text
        messages.append({"role": "assistant", "content": answer})
    assert done.stdout == "".join(message["content"] + "\n" for message in messages[1::2])


def test_info(tiny_folder):
    assert re.search(r"instructions +\w+.*threads +\d+.*memory +\d", cli("info").stdout, re.DOTALL)
    assert "8,192 tokens" in cli("info", tiny_folder).stdout


@pytest.mark.usefixtures("smollm")
def test_search_shows_its_tree_as_it_grows():
    arguments = [
        "search",
        SMOLLM,
        "Explain rain.",
        "--seed",
        "1",
        "--strategy",
        "beam:width=2,steps=2,step_tokens=24",
        "--max-tokens",
        "60",
    ]
    shown = on_terminal(*COMMAND, *arguments)
    growing, answer = shown.rsplit("Answer", 1)
    assert growing.count("prompt") > 2
    assert re.search(r"tokens/s: answering, at token \d+ of at most 60", growing)
    assert all(mark in growing for mark in "…✗★")
    assert re.search(r"\d+ tokens/s.*saved [1-9]", answer, re.DOTALL)
    first, second = (cli(*arguments).stdout.split(" tokens in ")[0] for _ in range(2))
    assert first == second


def test_search_gives_the_answer_as_text(reciter):
    shown = cli("search", reciter, "question").stdout
    assert "\nAnswer\n[red]one\ufffd[2J\n\ntwo\n\n" in shown
    assert "\x1b" not in shown
    shown = cli("search", reciter, "question", "--max-tokens", 2, "--answer-tokens", 0).stdout
    assert "\nAnswer\n(none: the model was still thinking" in shown


def test_generate_many_shows_progress_only_on_a_terminal(tiny_folder):
    script = (
        f"import reasoning_core as rc; rc.Generator({str(tiny_folder)!r})"
        ".generate_many(['a'] * 8, max_tokens=20)"
    )
    assert "Generating" in on_terminal(sys.executable, "-c", script)
    assert subprocess.run([sys.executable, "-c", script], capture_output=True).stderr == b""


def test_an_error_is_one_line(tiny_folder):
    for arguments in (["./absent", "hi"], [tiny_folder, "hi", "--top-p", 3]):
        done = cli("generate", *arguments)
        assert done.returncode == 1
        assert re.fullmatch(r"error: .*\n", done.stderr)
