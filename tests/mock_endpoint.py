"""An OpenAI-compatible endpoint on loopback, and rubric files."""

import json
import math
import re
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import yaml

GRADING = {"rubric": "Grade it.\n{prompt}\n{completion}", "grades": [1, 2, 3]}
COMPARING = {"rubric": "Which?\n{prompt}\n{completion_a}\n{completion_b}"}


def write_rubric(path, **values):
    Path(path).write_text(yaml.safe_dump(values))
    return str(path)


def answer(text, chances=None, finish_reason="stop"):
    """A chat completion. With `chances`, its text is one token and those are its alternatives."""
    top = [{"token": token, "logprob": math.log(chance)} for token, chance in (chances or {}).items()]
    logprobs = {"content": [{"token": text, "top_logprobs": top}]} if chances else None
    choice = {"message": {"role": "assistant", "content": text}, "logprobs": logprobs, "finish_reason": finish_reason}
    return {"choices": [choice]}


def prefers_the_longer(question):
    """It also likes whichever stands first."""
    first, second = map(len, re.findall(r"(?s)<completion_.>\n(.*?)\n</completion_.>", question))
    chance = 0.6 + 0.3 * ((first > second) - (first < second))
    return answer("A" if chance > 0.5 else "B", {"A": chance, "B": 1 - chance})


@contextmanager
def serving(respond):
    """`respond(question)` gives a body, or a status, headers and a body. The server notes its `requests`."""

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            body = json.loads(self.rfile.read(int(self.headers["content-length"])))
            server.requests.append({"path": self.path, "headers": self.headers, **body})
            response = respond(body["messages"][0]["content"])
            status, headers, body = response if isinstance(response, tuple) else (200, {}, response)
            text = json.dumps(body).encode()
            self.send_response(status)
            for name, value in ({"content-type": "application/json", "content-length": len(text)} | headers).items():
                self.send_header(name, value)
            self.end_headers()
            self.wfile.write(text)

        def log_message(self, *arguments):
            pass

    class Server(ThreadingHTTPServer):
        request_queue_size = 64

    with Server(("127.0.0.1", 0), Handler) as server:
        server.requests, server.url = [], f"http://127.0.0.1:{server.server_port}/v1"
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield server
        finally:
            server.shutdown()
