"""Runs other people's clients and routers against a live server, and records what they send.

It is run by hand, in a network namespace that has only loopback; see docs/development.md.
"""

import argparse
import json
import os
import socket
import subprocess
import sys
import tempfile
from collections import Counter
from pathlib import Path

HERE = Path(__file__).parent
sys.path.insert(0, str(HERE.parent / "python"))

from routers import router  # noqa: E402
from serving import QUESTION, running  # noqa: E402

import reasoning_core as rc  # noqa: E402
from reasoning_core.server import create_app  # noqa: E402

QUIET = {
    "HF_HUB_OFFLINE": "1",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "DO_NOT_TRACK": "1",
    "LITELLM_LOCAL_MODEL_COST_MAP": "True",
    "LITELLM_TELEMETRY": "False",
    "LANGSMITH_TRACING": "false",
}


class Recorder:
    def __init__(self, app):
        self.app, self.sender, self.requests = app, None, []

    async def __call__(self, scope, receive, send):
        body = bytearray()
        seen = {"from": self.sender, "method": scope["method"], "path": scope["path"]}

        async def receiving():
            message = await receive()
            body.extend(message.get("body", b""))
            return message

        async def sending(message):
            if message["type"] == "http.response.start":
                self.requests.append(
                    seen | {"body": json.loads(body or "null"), "status": message["status"]}
                )
            await send(message)

        await self.app(scope, receiving, sending)


def run_clients(recorder, url, environment, model):
    def run(sender, program, *arguments):
        recorder.sender = sender
        with tempfile.TemporaryDirectory() as folder:
            command = [environment / "bin" / program, *arguments]
            subprocess.run(command, env=os.environ | QUIET, cwd=folder, check=True)

    for client in ("litellm", "langchain"):
        run(client, "python", HERE.resolve() / "talk.py", client, f"{url}/v1")
    run(
        *("guidellm", "guidellm", "run", "--backend", f"kind=openai_http,target={url}"),
        *("--tokenizer", f"kind=hf_auto,model={model}", "--profile", "kind=synchronous"),
        *("--data", "kind=synthetic_text,prompt_tokens=16,output_tokens=16"),
        *("--constraint", "kind=max_requests,count=2"),
    )


def run_routers(recorder, url, environment):
    for name in ("smg", "vllm-router", "sglang-router"):
        recorder.sender = name
        with router(environment, name, [url]) as client:
            for stream in (False, True):
                for reply in (
                    client.chat(QUESTION, max_tokens=4, stream=stream),
                    client.complete("Once", max_tokens=4, stream=stream),
                ):
                    assert list(reply) if stream else reply.choices


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", help="one that has been downloaded, and calls tools")
    parser.add_argument("clients", type=Path, help="a venv with litellm, langchain and guidellm")
    parser.add_argument("routers", type=Path, help="a venv with smg, vllm-router and sglang-router")
    arguments = parser.parse_args()
    if [name for _, name in socket.if_nameindex()] != ["lo"]:
        sys.exit("this network has more than loopback")
    with rc.Generator(arguments.model, weights="int8") as gen:
        recorder = Recorder(create_app(gen, thinking=rc.Thinking(budget=64)))
        with running(recorder) as client:
            run_clients(recorder, client.url, arguments.clients.resolve(), arguments.model)
            run_routers(recorder, client.url, arguments.routers.resolve())
    print(Counter((one["from"], one["path"], one["status"]) for one in recorder.requests))
    posts = [one for one in recorder.requests if one["method"] == "POST" and one["status"] == 200]
    lines = (json.dumps({name: one[name] for name in ("from", "path", "body")}) for one in posts)
    (HERE.parent / "fixtures/client_requests.jsonl").write_text("\n".join(lines) + "\n")


if __name__ == "__main__":
    main()
