"""Has other people's agents finish a task with a tool, against a live server.

It is run by hand, in a network namespace that has only loopback; see docs/development.md.
"""

import argparse
import json
import logging
import os
import socket
import subprocess
import sys
import tempfile
from pathlib import Path

HERE = Path(__file__).parent
sys.path.insert(0, str(HERE.parent / "python"))

from chat_formats import FAMILIES, written  # noqa: E402
from checkpoints import edit_json, save_chain  # noqa: E402
from serving import served  # noqa: E402

import reasoning_core as rc  # noqa: E402

QUIET = {"DO_NOT_TRACK": "1", "OPENAI_AGENTS_DISABLE_TRACING": "1"}
CODEX_CONFIG = """
model = "default"
model_provider = "local"
check_for_update_on_startup = false
analytics.enabled = false
feedback.enabled = false
model_providers.local = {{ name = "local", base_url = "{url}/v1" }}
"""


def run_libraries(model, python):
    with rc.Generator(model, weights="int4") as gen, served(gen) as client:
        settings = {"OPENAI_BASE_URL": f"{client.url}/v1", "ANTHROPIC_BASE_URL": client.url}
        settings |= dict.fromkeys(("OPENAI_API_KEY", "ANTHROPIC_API_KEY"), "-")
        for name in ("agents-sdk", "openai", "anthropic"):
            command = [python, HERE / "agent_tasks.py", name]
            subprocess.run(command, env=os.environ | QUIET | settings, check=True)
        print(gen.stats().tokens_cached, "tokens came from the cache")


def save_scripted(folder):
    """A model that thinks and runs a command, and then answers once it has the command's output."""
    call = written("hermes", [("exec_command", {"cmd": "echo $((700 + 31))"})])
    chain = {"": {"<think>": 1}, "<think>": {"I run it.": 1}, "I run it.": {"</think>": 1}}
    chain |= {"</think>": {call: 1}, "never": {"<after>": 1}, "<after>": {"It printed 731.": 1}}
    template = FAMILIES["hermes"].template + (
        "{{ '<after>' if messages[-1].role == 'tool' and '731' in messages[-1].content }}"
    )
    edit_json(save_chain(folder, chain) / "tokenizer_config.json", chat_template=template)
    edit_json(folder / "config.json", max_position_embeddings=2**17)
    return folder


def run_codex(codex):
    with tempfile.TemporaryDirectory() as scratch:
        home, work, model = (Path(scratch) / name for name in ("home", "work", "model"))
        with rc.Generator(save_scripted(model)) as gen, served(gen) as client:
            home.mkdir()
            work.mkdir()
            (home / "config.toml").write_text(CODEX_CONFIG.format(url=client.url))
            printed = subprocess.run(
                [codex, "exec", "--json", "--skip-git-repo-check", "What is 700 + 31?"],
                env=os.environ | QUIET | {"CODEX_HOME": str(home)},
                cwd=work,
                stdin=subprocess.DEVNULL,
                stdout=subprocess.PIPE,
                text=True,
                timeout=200,
            ).stdout
    print(printed)
    assert "It printed 731." in printed
    assert json.loads(printed.splitlines()[-1])["type"] == "turn.completed"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM3-3B")
    parser.add_argument("--python", help="one with openai-agents and pydantic-ai")
    parser.add_argument("--codex", help="the command")
    arguments = parser.parse_args()
    if [name for _, name in socket.if_nameindex()] != ["lo"]:
        sys.exit("run this in a network namespace that has only loopback")
    logging.basicConfig(format="%(message)s")
    logging.getLogger("reasoning_core").setLevel(logging.INFO)
    if arguments.codex:
        run_codex(Path(arguments.codex).absolute())
    if arguments.python:
        run_libraries(arguments.model, arguments.python)


if __name__ == "__main__":
    main()
