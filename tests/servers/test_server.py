"""Answers that a real server gives only by chance: parsed tool calls, and failures."""

import json
import shutil
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path

import pytest

import pintune as pt
from tests.kit import run, write
from tests.tasks.tiny import write_lines

pytestmark = pytest.mark.usefixtures("here")
TOOLS = [{"type": "function", "function": {"name": "map", "parameters": {}}}]
ASKED = {"role": "user", "content": "Peru"}


@contextmanager
def scripted(*answers, models=("only",)):
    """The last answer repeats. One that is a number is that status, with the key in its text."""
    seen, waiting = [], [*answers]

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            self.answer({"data": [{"id": name} for name in models]})

        def do_POST(self):
            seen.append(
                (self.path, json.loads(self.rfile.read(int(self.headers["Content-Length"]))))
            )
            self.answer(waiting.pop(0) if waiting[1:] else waiting[0])

        def answer(self, body):
            self.send_response(body if isinstance(body, int) else 200)
            self.send_header("Content-Type", "application/json")
            self.send_header("Retry-After-Ms", "1")
            self.end_headers()
            body = (
                {"error": {"message": self.headers["Authorization"]}}
                if isinstance(body, int)
                else body
            )
            self.wfile.write(body.encode() if isinstance(body, str) else json.dumps(body).encode())

        def log_message(self, *args):
            pass

    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}", seen
        finally:
            server.shutdown()


def said(content=None, reason="stop", **more):
    return {
        "choices": [
            {"message": {"content": content, **more}, "text": content, "finish_reason": reason}
        ]
    }


def call(arguments, name="map"):
    return {"id": "1", "type": "function", "function": {"name": name, "arguments": arguments}}


def verified(llama, address, code, *more):
    return run("verify", llama, "--pins", "pins.jsonl", "--server", address, *more, code=code)


@pytest.fixture
def lima():
    write_lines("pins.jsonl", [{"messages": [ASKED, {"role": "assistant", "content": "Lima"}]}])


@pytest.mark.parametrize(
    ("answer", "code"),
    [
        (said("Lima"), 0),
        (said("Lima\n"), 0),
        (said("Lima", "length"), 1),
        (said("Lima, Peru"), 1),
        (said("lima"), 1),
        (said(None), 1),
        (said("Lima", "tool_calls", tool_calls=[call("{}")]), 1),
        (said("Lima", "content_filter"), 2),
        (said("Li", "length") | {"usage": {"completion_tokens": 1}}, 2),
        (said(["Lima"]), 2),
        ({"choices": []}, 2),
        ("<html>", 2),
        (400, 2),
        (500, 2),
    ],
)
def test_only_an_answer_can_break_a_pin(llama, lima, answer, code, monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", "s3cret")
    with scripted(answer) as (address, _):
        outcome = verified(llama, address, code, "--json")
    assert outcome.json["status"] == ["verified", "broken", "error"][code]
    assert "s3cret" not in outcome.out + outcome.err


def test_a_busy_server_is_asked_again_and_one_that_is_gone_is_an_error(llama, lima):
    with scripted(503, 429, said("Lima")) as (address, seen):
        verified(llama, f"{address}/v1/", 0)
    request = {"model": "only", "messages": [ASKED], "temperature": 0, "max_tokens": 4}
    assert seen == [("/v1/chat/completions", request)] * 3
    assert "gave no answer" in verified(llama, address, 2).err


@pytest.mark.parametrize(
    ("calls", "code"),
    [
        ([call('{"city":"La Paz"}')], 0),
        ([call('{"city":"LaPaz"}')], 1),
        ([call('{"city":"La Paz"}', "plan")], 1),
        ([call('{"city":"La Paz"}')] * 2, 1),
        ([call('{"city":')], 1),
    ],
)
def test_a_parsed_tool_call_is_compared_with_the_pinned_one(llama, calls, code):
    function = {"name": "map", "arguments": {"x": 1}}
    earlier = {"role": "assistant", "tool_calls": [{"function": function}]}
    last = {"role": "assistant", "tool_calls": [call('{"city": "La Paz"}')]}
    turns = [ASKED, earlier, {"role": "tool", "content": "7"}, last]
    write_lines("pins.jsonl", [{"messages": turns, "tools": TOOLS}])
    with scripted(said(None, "tool_calls", tool_calls=calls)) as (address, seen):
        verified(llama, address, code)
    ((_, request),) = seen
    assert request["tools"] == TOOLS
    assert request["messages"][1]["tool_calls"] == [call('{"x": 1}') | {"id": "call_0"}]


def test_a_plain_prompt_is_completed_and_its_first_space_counts(llama):
    write("pins.csv", "prompt,completion", [("Peru is", " Lima"), ("Japan is", " Tokyo")])
    with scripted(said(" Lima, and", "length"), said("Tokyo")) as (address, seen):
        result = pt.verify(llama, "pins.csv", server=address)
    assert [(own["completion"], own["prediction"]) for own in result.broken] == [
        (" Tokyo", "Tokyo")
    ]
    assert [path for path, _ in seen] == ["/v1/completions"] * 2


def test_one_of_several_models_must_be_named(llama, lima):
    with scripted(said("Lima"), models=["base", "fix"]) as (address, seen):
        assert "'base, fix'; name one with --server-model" in verified(llama, address, 2).err
        verified(llama, address, 0, "--server-model", "fix")
    assert seen[0][1]["model"] == "fix"


def test_what_no_server_can_be_asked_is_refused(llama, lima, first):
    for address in ["localhost:1", "http://me:s3cret@localhost:1", "http://localhost:1?key=s3cret"]:
        refused = verified(llama, address, 2).err
        assert "takes an address" in refused
        assert "s3cret" not in refused
    with scripted(said("x")) as (address, seen):
        refused = run("verify", "--pins", first.folder, "--server", address, code=2)
    assert "only for a causal language model" in refused.err
    assert not seen


@pytest.mark.parametrize(("text", "code"), [(" 45", 0), (" 45.", 0), (" 450", 1)])
def test_an_answer_that_runs_on_in_its_last_word_is_another(llama, text, code):
    write_lines("pins.jsonl", [{"prompt": "Peru is", "completion": " 45"}])
    with scripted(said(text, "length")) as (address, _):
        verified(llama, address, code)


@pytest.mark.parametrize(("more", "code"), [({}, 0), ({"reasoning_content": "Hm"}, 1)])
def test_an_empty_thought_that_the_server_drops_still_counts(llama, lima, more, code):
    template = Path(shutil.copytree(llama, "thinking"), "chat_template.jinja")
    thought = "{% if m.role == 'assistant' %}<think>{{ m.reasoning_content }}</think>{% endif %}"
    template.write_text(template.read_text().replace("{{ m.content", thought + "{{ m.content"))
    with scripted(said("Lima", **more)) as (address, _):
        verified("thinking", address, code)
