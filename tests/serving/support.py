"""The server's job on a thread of the test's own process, on a free port of the loopback address."""

import http.client
import json
import queue
import threading
import time
from contextlib import contextmanager, suppress
from urllib.parse import urlsplit

from openai import OpenAI

from studio import jobs
from studio.config import ServeConfig
from studio.errors import Cancelled
from studio.events import Listening, Monitor, Traffic

HELLO = [{"role": "user", "content": "What colour is box 3?"}]
ENDLESS = {"logit_bias": {"2": -100}}  # The tiny models' stop token.


class Server:
    def __init__(self):
        self.ready = queue.SimpleQueue()
        self.traffic = Traffic(0, 0, 0, 0)
        self.events = []
        self.monitor = Monitor(self._note)

    def _note(self, event):
        self.events.append(event)
        if isinstance(event, Listening):
            self.ready.put(event)
        if isinstance(event, Traffic):
            self.traffic = event

    def ask(self, messages=HELLO, **settings):
        settings = {"model": self.models[0], "temperature": 0, "max_tokens": 12} | settings
        return self.client.chat.completions.create(messages=messages, **settings)

    def text(self, messages=HELLO, **settings):
        return self.ask(messages, **settings).choices[0].message.content

    def send(self, body=None, headers=None, method="POST", path="/v1/chat/completions"):
        """Without waiting for the response. A dict changes a good request; anything else is the body itself."""
        if isinstance(body, dict):
            body = json.dumps({"model": self.models[0], "messages": HELLO, "max_tokens": 2} | body)
        connection = http.client.HTTPConnection(urlsplit(self.url).netloc, timeout=60)
        connection.request(method, path, body, {"Content-Type": "application/json"} | (headers or {}))
        return connection

    def fetch(self, *arguments, **options):
        return reply_of(self.send(*arguments, **options))

    def wait_for(self, **counts):
        deadline = time.monotonic() + 30
        while not vars(self.traffic).items() >= counts.items():
            assert time.monotonic() < deadline, self.traffic
            time.sleep(0.01)


def reply_of(connection):
    response = connection.getresponse()
    reply = response.status, json.loads(response.read())
    connection.close()
    return reply


@contextmanager
def serving(*sources, key=None, **settings):
    server = Server()
    server.sources = sources
    config = ServeConfig(sources=list(map(str, sources)), port=0, device="cpu", **settings)

    def run():
        try:
            with suppress(Cancelled):
                jobs.serve(config, server.monitor, key=key)
        except Exception as error:
            server.ready.put(error)
            raise

    thread = threading.Thread(target=run)
    thread.start()
    try:
        listening = server.ready.get(timeout=300)
        assert isinstance(listening, Listening), listening
        server.url, server.models = listening.url, listening.models
        with OpenAI(base_url=server.url, api_key=key or "none", max_retries=0, timeout=120) as server.client:
            yield server
    finally:
        server.monitor.cancel()
        thread.join()
