"""Live servers on loopback, and a plain client for them."""

import contextlib
import http.client
import json
import os
import re
import subprocess
import sys
import threading
import time

import openai
import uvicorn

from reasoning_core.server import _running, create_app

os.environ["NO_PROXY"] = os.environ["no_proxy"] = "127.0.0.1,localhost," + os.getenv("no_proxy", "")
QUESTION = [{"role": "user", "content": "Why?"}]


class Client:
    def __init__(self, port, key=None, prefix=""):
        self.port, self.key, self.prefix = port, key, prefix
        self.url = f"http://127.0.0.1:{port}{prefix}"
        self.openai = openai.OpenAI(base_url=f"{self.url}/v1", api_key=key or "-", max_retries=0)

    def with_key(self, key):
        return Client(self.port, key, self.prefix)

    def chat(self, messages=QUESTION, extra=None, **options):
        create = self.openai.chat.completions.create
        return create(model="default", messages=messages, extra_body=extra, **options)

    def complete(self, prompt, extra=None, **options):
        create = self.openai.completions.create
        return create(model="default", prompt=prompt, extra_body=extra, **options)

    def send(self, method, path, body=None, headers=None):
        """The connection, with its answer unread."""
        usual = {"Content-Type": "application/json"}
        if self.key:
            usual["Authorization"] = f"Bearer {self.key}"
        connection = http.client.HTTPConnection("127.0.0.1", self.port, timeout=120)
        data = json.dumps(body) if isinstance(body, dict) else body
        connection.request(method, self.prefix + path, data, usual | (headers or {}))
        return connection

    def call(self, method, path, body=None, headers=None):
        """The status, and the JSON or else the text."""
        with contextlib.closing(self.send(method, path, body, headers)) as connection:
            response = connection.getresponse()
            text = response.read().decode()
        is_json = response.getheader("Content-Type") == "application/json"
        return response.status, json.loads(text) if is_json else text

    def ok(self, method, path, body=None):
        status, answer = self.call(method, path, body)
        assert status == 200, answer
        return answer

    def metric(self, name):
        lines = re.findall(rf"^{name}{{.*}} (\S+)$", self.ok("GET", "/metrics"), re.MULTILINE)
        assert lines, name
        return sum(map(float, lines))


def eventually(condition):
    deadline = time.monotonic() + 60
    while not (value := condition()):
        assert time.monotonic() < deadline
        time.sleep(0.01)
    return value


@contextlib.contextmanager
def running(app, prefix=""):
    with _running.bind("127.0.0.1", 0) as bound:
        bound.listen()
        config = uvicorn.Config(app, lifespan="off", log_config=None, timeout_graceful_shutdown=1)
        server = uvicorn.Server(config)
        client = Client(bound.getsockname()[1], prefix=prefix)
        thread = threading.Thread(target=server.run, args=([bound],))
        thread.start()
        try:
            yield client
        finally:
            server.should_exit = True
            thread.join()


def served(gen, **settings):
    return running(create_app(gen, **settings))


@contextlib.contextmanager
def command(folder, *arguments):
    """`reasoning-core serve`, as a client with the `process`."""
    words = ["serve", folder, "--port=0", "--name=default", "--threads=1", *arguments]
    with subprocess.Popen(
        [sys.executable, "-m", "reasoning_core", *map(str, words)],
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
    ) as process:
        try:
            said = ""
            while not (address := re.search(r"at http://127\.0\.0\.1:(\d+)", said)):
                line = process.stderr.readline()
                assert line, said
                said += line
            client = Client(int(address[1]))
            client.process = process
            yield client
        finally:
            process.kill()
