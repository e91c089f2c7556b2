"""A stand-in for an OpenAI-compatible teacher, on loopback, and a keyring in memory."""

import json
import re
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import keyring.backend

ITEMS = {
    "red": "towels",
    "green": "helmets",
    "blue": "ropes",
    "black": "lamps",
    "white": "maps",
    "pink": "oars",
}
FACTS = [f"The {colour} locker holds {41 + n} {item}." for n, (colour, item) in enumerate(ITEMS.items())]
HANDBOOK = "# Lockers\n\n{}\n\n# More lockers\n\n{}\n".format(" ".join(FACTS[:3]), " ".join(FACTS[3:]))


def about_lockers(body):
    """Good questions, with a wrong answer, a copy and an invented name among them."""
    colour, count, item = re.search(
        r"The (\w+) locker holds (\d+) (\w+)", body["messages"][-1]["content"]
    ).groups()
    instruction = body["messages"][0]["content"]
    if "restate" in instruction:
        return (
            f"1. Tell me about the {item}. [There are {count} {item} in the {colour} locker.]\n"
            f"2. Describe the {colour} locker's {item}. [The {colour} locker holds 7 {item}.]"
        )
    if "everyday" in instruction:
        return (
            f"Sure! Here you are:\n1. Can you tell me our stock of {item}? [{count}]\n"
            f"2. I need {item}: what quantity is left? [{count}]\n"
            f"3. Does Zelda count the {item}? [{count}]\n4. Any idea on numbers for {colour} {item}? [{count}]"
        )
    if body["seed"]:
        return f"1. Count the {item} for me? [{count}]\n2. Are there {item} in a {colour} locker? [Yes]"
    return (
        f"1. How many {item} does the {colour} locker hold? [{count}]\n"
        f"2. What is the number of {item} kept in {colour}? [{count}]\n"
        f"3. How old are the {item}? [9 years]\n4. How many {item} does the {colour} locker hold now? [{count}]"
    )


def by_colour(body):
    """Labels a box by its colour, and writes more boxes when it is asked to."""
    text = body["messages"][-1]["content"]
    if wanted := re.search(r"that have the label (\w+)", text):
        colours = [wanted[1]] * 4 + ["red"]
        return "\n".join(f"{n}. {colour} crate {body['seed']}x{n}" for n, colour in enumerate(colours, 1))
    return json.dumps({"label": next((colour for colour in ITEMS if colour in text), "none")})


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        self.server.listings += 1
        self._send(200, {"object": "list", "data": [{"id": name} for name in self.server.models]})

    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        self.server.asked.append(body)
        self.server.headers.append({name.lower(): value for name, value in self.headers.items()})
        answer = self.server.answer(body)
        if isinstance(answer, str):
            choice = {"message": {"role": "assistant", "content": answer}, "finish_reason": "stop"}
            answer = 200, {"choices": [choice], "usage": {"total_tokens": 100}}
        self._send(*answer)

    def _send(self, status, body, headers=None):
        content = json.dumps(body).encode()
        self.send_response(status)
        usual = {"Content-Type": "application/json", "Content-Length": len(content), "retry-after-ms": 1}
        for name, value in (usual | (headers or {})).items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(content)

    def log_message(self, *_):
        pass


@contextmanager
def stand_in(answer=about_lockers):
    """`answer` takes a request's body, and gives the reply's text, or a status, a body and perhaps headers."""
    with ThreadingHTTPServer(("127.0.0.1", 0), _Handler) as server:
        server.answer, server.models, server.listings = answer, ["wise"], 0
        server.asked, server.headers = [], []
        server.host = f"127.0.0.1:{server.server_port}"
        server.url = f"http://{server.host}/v1"
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield server
        finally:
            server.shutdown()


class MemoryKeyring(keyring.backend.KeyringBackend):
    priority = 0

    def __init__(self):
        self.saved = {}

    def get_password(self, service, name):
        return self.saved.get((service, name))

    def set_password(self, service, name, password):
        self.saved[service, name] = password

    def delete_password(self, service, name):
        del self.saved[service, name]


def without_real_keys(monkeypatch):
    for name in ("OPENAI_API_KEY", "OPENAI_BASE_URL"):
        monkeypatch.delenv(name, raising=False)
    memory = MemoryKeyring()
    monkeypatch.setattr("keyring.core._keyring_backend", memory)
    return memory


def rows_of(path):
    return [json.loads(line) for line in path.read_text(encoding="utf-8").splitlines()]
