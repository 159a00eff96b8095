"""The real client libraries, against a server on this machine."""

import email.utils
import importlib.util
import json
import socket
import threading
import time
from pathlib import Path

import pytest

from max_evol.agents.models import hosted
from max_evol.agents.models.desk import Desk
from max_evol.agents.models.messages import Message
from max_evol.settings import load_settings
from max_evol.tools.failure import FailureError
from tests.agents.loopback import KEY, Loopback, Raw, Say

HELLO = [Message("system", "Be brief."), Message("user", "Hello?")]
HTML = {"Content-Type": "text/html"}


def desk(model="openai:m", told=None, **settings):
    return Desk(load_settings(model=model, **settings), Path("run"), told)


def refusal(asking, *versions, **more):
    with pytest.raises(FailureError) as caught:
        asking.require_usable("chat")
        asking.ask("chat", *(versions or [HELLO]), **more)
    return caught.value.failure


@pytest.mark.parametrize(
    ("provider", "path", "header"),
    [
        ("openai", "/v1/chat/completions", "authorization"),
        ("gemini", "/v1/chat/completions", "authorization"),
        ("openrouter", "/v1/chat/completions", "authorization"),
        ("azure", "/openai/deployments/m/chat/completions", "api-key"),
        ("anthropic", "/v1/messages", "authorization"),
    ],
)
def test_each_provider_speaks_its_protocol(monkeypatch, provider, path, header):
    variable = "AZURE_OPENAI" if provider == "azure" else provider.upper()
    monkeypatch.setenv(f"{variable}_API_KEY", KEY)
    script = [Raw(529, "busy"), Say("Hi.", usage=(7, 2)), Say("Hi", "length"), Raw(401)]
    with Loopback(script) as server:
        url = server.origin if provider in ("azure", "anthropic") else server.url
        settings = {"base_url": url, "reply_tokens": 500}
        asking = desk(f"{provider}:m", providers={provider: settings})
        reply, cut = asking.ask("chat", HELLO), asking.ask("chat", HELLO)
        assert f"Check {variable}_API_KEY" in refusal(asking).message
    assert (reply.text, reply.input_tokens, reply.output_tokens) == ("Hi.", 7, 2)
    assert (reply.truncated, cut.truncated) == (False, True)
    assert server.paths[0].startswith(path)
    assert KEY in server.headers[0][header]
    assert not {"tools", "functions", "response_format"} & set(server.requests[0])


@pytest.mark.parametrize("provider", ["ollama", "vllm", "llamacpp", "mine"])
def test_another_server_never_gets_the_openai_key(serve, provider):
    server = serve(["Hi."])
    asking = desk(f"{provider}:qwen:7b", providers={provider: {"base_url": server.url}})
    assert asking.ask("chat", HELLO).text == "Hi."
    assert server.requests[0]["model"] == "qwen:7b"
    assert KEY not in json.dumps(server.headers)


@pytest.mark.parametrize(
    "fault",
    [
        Raw(429),
        Raw(500),
        Raw(502, b"<html>Bad gateway</html>", HTML),
        Raw(200, b'{"choices": [{"mess'),
        Raw(200, b"<html>Log in</html>", HTML),
        Raw(200, {"choices": []}),
        Raw(200, {"error": {"message": "upstream failed"}}),
        Raw(200, b"{", {"Content-Length": 500}),
    ],
)
def test_a_passing_fault_is_tried_again_but_not_for_ever(serve, fault):
    server, told = serve([fault, "Hi.", fault]), []
    asking = desk(told=told.append)
    assert asking.ask("chat", HELLO).text == "Hi."
    assert "trying again" in told[0]
    assert refusal(asking).kind == "unavailable"
    assert len(server.requests) == 2 + 4


@pytest.mark.parametrize("slow", [Say("Late.", pause=60), Raw(200, b" " * 6000, drip=0.01)])
def test_a_reply_has_a_deadline_however_it_trickles(serve, slow):
    serve([slow])
    failure = refusal(desk(model_timeout=0.3, model_retries=0))
    assert failure.kind == "unavailable"
    assert "timed out" in failure.message


def test_retry_after_is_honoured(serve):
    server = serve([Raw(429, headers={"Retry-After": "0.4"}), "Hi."])
    desk().ask("chat", HELLO)
    assert server.times[1] - server.times[0] >= 0.4


def test_retry_after_in_each_form():
    date = email.utils.formatdate(time.time() + 1000, usegmt=True)
    assert 900 < hosted.retry_after({"retry-after": date}) <= 1000
    assert hosted.retry_after({"retry-after-ms": "250", "retry-after": "1"}) == 0.25
    assert [hosted.retry_after({"retry-after": text}) for text in ("soon", "nan")] == [None] * 2


@pytest.mark.parametrize(
    ("fault", "cause"),
    [
        (Raw(401, f"Incorrect API key: {KEY}"), "the key was refused"),
        (Raw(404, "no model m"), "HTTP 404: no model m"),
        (Raw(429, {"error": {"code": "insufficient_quota", "message": "Pay"}}), "Pay"),
        (Raw(429, headers={"Retry-After": "3600"}), "a pause of 3,600 s"),
    ],
)
def test_a_lasting_fault_is_named_at_once(serve, fault, cause):
    server = serve([fault])
    failure = refusal(desk())
    assert (failure.kind, len(server.requests)) == ("unavailable", 1)
    assert cause in failure.message
    assert KEY not in failure.message


def test_a_dead_endpoint_is_named_without_its_password(monkeypatch):
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        place = f"127.0.0.1:{unused.getsockname()[1]}"
        monkeypatch.setenv("OPENAI_BASE_URL", f"http://me:hunter2@{place}/v1")
        message = refusal(desk()).message
    assert place in message
    assert "refused" in message
    assert "hunter2" not in message


@pytest.mark.parametrize(
    ("model", "settings", "kind", "told"),
    [
        ("openai:m", {}, "unavailable", "set OPENAI_API_KEY"),
        ("azure:m", {}, "unavailable", "set AZURE_OPENAI_ENDPOINT"),
        ("opnai:m", {}, "usage", "Did you mean openai"),
        ("vllm:m", {"cost_budget": 1}, "usage", "needs a price"),
        ("vllm:m", {"providers": {"vllm": {"base_url": "localhost:1"}}}, "usage", "not an http"),
        ("replay:absent.json", {}, "usage", "neither a recording"),
    ],
)
def test_a_mistake_is_found_without_a_request(model, settings, kind, told):
    with pytest.raises(FailureError, match=told) as caught:
        desk(model, **settings).require_usable("chat")
    assert caught.value.failure.kind == kind


def test_a_missing_extra_is_named(monkeypatch):
    monkeypatch.setattr(importlib.util, "find_spec", lambda name: None)
    with pytest.raises(FailureError, match=r"max-evol\[anthropic\]"):
        desk("anthropic:m").require_usable("chat")


def test_a_fallback_is_announced_and_then_kept(serve):
    server = serve(lambda request: Raw(404, "gone") if request["model"] == "a" else "Hi.")
    asking = desk("openai:a,openai:b")
    assert [asking.ask("chat", HELLO).model for _ in range(2)] == ["openai:b"] * 2
    assert [each["model"] for each in server.requests] == ["a", "b", "b"]
    assert asking.notes() == ["Fell back to openai:b: openai:a: HTTP 404: gone."]


def test_a_stream_arrives_in_pieces_and_a_broken_one_is_not_a_reply(serve):
    serve([Say("Half of", finish=None), "One two three four."])
    pieces = []
    reply = desk().ask("chat", HELLO, on_text=pieces.append)
    assert pieces == ["Half of", "One two ", "three fo", "ur."]
    assert (reply.text, reply.output_tokens) == ("One two three four.", 20)


@pytest.mark.parametrize(
    "words",
    [
        "This model's maximum context length is 1000 tokens",
        "the request exceeds the available context size",
        "prompt is too long",
    ],
)
def test_an_overflow_brings_a_shorter_prompt_or_a_failure(serve, words):
    server = serve(lambda request: Raw(400, words) if len(str(request)) > 2000 else "Hi.")
    long, short = [Message("user", "word " * 1000)], [Message("user", "word")]
    asking = desk()
    assert [asking.ask("chat", long, short).text for _ in range(2)] == ["Hi."] * 2
    assert len(server.requests) == 3, "the limit is learnt once"
    assert refusal(asking, long).kind == "model"


def test_the_token_budget_limits_a_reply_and_then_refuses(serve):
    server = serve([Say("Hi.", usage=(500, 400))])
    asking = desk(token_budget=1000)
    asking.ask("chat", HELLO)
    assert 900 < server.requests[0]["max_completion_tokens"] < 1000
    assert (refusal(asking).kind, len(server.requests)) == ("budget", 1)


def test_the_cost_budget_outlives_the_process(serve):
    serve([Say("Hi.", usage=(100_000, 30_000))])
    settings = {"cost_budget": 0.5, "providers": {"openai:m": {"price": [2, 10]}}}
    desk(**settings).ask("chat", HELLO)
    assert desk(**settings).usage()[0].cost == pytest.approx(0.5)
    assert "0.5000 of the cost budget" in refusal(desk(**settings)).message


def test_tokens_are_estimated_where_the_server_counts_none(serve):
    serve([Say("x" * 300, usage=None)])
    reply = desk().ask("chat", HELLO)
    assert (reply.estimated, reply.output_tokens) == (True, 100)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16"])
def test_the_relay_finds_a_reply_that_came_while_the_run_was_down(tmp_path, encoding):
    assert refusal(desk("relay:box", model_timeout=0.3)).kind == "unavailable"
    (request,) = (tmp_path / "box").iterdir()
    assert "Be brief." in request.read_text()
    Path(str(request).replace(".request.", ".reply.")).write_bytes("Hé\r\n".encode(encoding))
    assert desk("relay:box").ask("chat", HELLO).text == "Hé\n"


def test_closing_the_desk_ends_a_wait():
    asking = desk("relay:box")
    threading.Timer(0.1, asking.close).start()
    assert refusal(asking).kind == "unavailable"


@pytest.mark.parametrize(
    ("text", "told"), [("{", "damaged"), ('{"format_version": 9}', "newer max-evol")]
)
def test_a_recording_that_cannot_be_read(text, told):
    Path("old.json").write_text(text)
    assert told in refusal(desk("replay:old.json")).message


def test_a_recording_replaces_no_other_file_and_not_itself(serve):
    serve(["Hi."])
    desk(record="copy.json").ask("chat", HELLO)
    assert "being replayed" in refusal(desk("replay:copy.json", record="copy.json")).message
    Path("mine.py").write_text("x = 1")
    assert "not a recording" in refusal(desk(record="mine.py")).message
