"""What a server is sent: which key, and what about thinking."""

import io
import json
import threading
from contextlib import ExitStack
from http.server import ThreadingHTTPServer

import pytest

from regraft.inference.chat import greedy_replies
from regraft.inference.endpoint import Client, Endpoint
from regraft.inference.served import ServedChatModel
from tests.support import llama_cpp

FOR_OPENAI = {
    "OPENAI_API_KEY": "for-openai-1",
    "OPENAI_ADMIN_KEY": "for-openai-2",
    "OPENAI_ORG_ID": "for-openai-3",
    "OPENAI_PROJECT_ID": "for-openai-4",
    "OPENAI_CUSTOM_HEADERS": "X-Gateway: for-openai-5\nAuthorization: Bearer for-openai-6",
}


@pytest.fixture
def serve(monkeypatch):
    """Starts a server, and returns its address and the headers of each request that it gets."""
    for name, value in (FOR_OPENAI | {"MINE": "my-own-key"}).items():
        monkeypatch.setenv(name, value)

    def start(redirect_to=None, wants_a_key=False):
        seen = []

        class Handler(llama_cpp.handler(False)):
            def send(self, body):
                seen.append(self.headers)
                if not (redirect_to or wants_a_key):
                    return super().send(body)
                self.send_response(307 if redirect_to else 401)
                self.send_header("Location", f"{redirect_to}{self.path}")
                return self.end_headers()

        server = stack.enter_context(ThreadingHTTPServer(("127.0.0.1", 0), Handler))
        threading.Thread(target=server.serve_forever, args=(0.02,), daemon=True).start()
        stack.callback(server.shutdown)
        return f"http://127.0.0.1:{server.server_port}", seen

    with ExitStack() as stack:
        yield start


def keys_in(seen):
    assert not any("for-openai" in str(headers) for headers in seen)
    return {headers["Authorization"] for headers in seen}


@pytest.mark.parametrize("command", [("chat", "-p", "w1"), ("evaluate", "--quick")])
@pytest.mark.parametrize(("flags", "key"), [((), "none"), (("--key-variable", "MINE"), "my-own-key")])
def test_another_server_gets_only_the_key_that_is_named(cli, serve, command, flags, key):
    url, seen = serve()
    cli(*command, url, *flags)
    assert keys_in(seen) == {f"Bearer {key}"}


def test_a_generator_gets_no_key_that_is_not_named(cli, serve, config):
    url, seen = serve(wants_a_key=True)
    path = config(synthesize={"endpoint": {"url": url, "model": "ours"}, "times": 2})
    assert "synthesize.endpoint.key_variable" in cli("synthesize", path, status=1)
    assert keys_in(seen) == {"Bearer none"}


def test_a_redirect_does_not_take_the_key_to_another_server(cli, serve):
    other, seen_by_other = serve()
    url, seen = serve(redirect_to=other)
    assert "w9" in cli("chat", url, "-p", "w1", "--key-variable=MINE")
    assert (keys_in(seen), keys_in(seen_by_other)) == ({"Bearer my-own-key"}, {None})


def test_among_several_servers_a_key_goes_to_the_one_that_it_is_named_for(cli, serve):
    (url, seen), (other, seen_by_other) = serve(), serve()
    for wrong in ("MINE", "elsewhere:1=MINE"):
        cli("chat", url, other, "-p", "w1", "--key-variable", wrong, status=2)
    assert "sk-typed" not in cli("chat", url, "-p", "w1", "--key-variable=sk-typed", status=2)
    assert not seen
    cli("chat", url, other, "-p", "w1", f"--key-variable={url.removeprefix('http://')}=MINE")
    assert (keys_in(seen), keys_in(seen_by_other)) == ({"Bearer my-own-key"}, {"Bearer none"})


@pytest.mark.parametrize(
    ("url", "variable"),
    [
        ("https://api.openai.com/v1", "OPENAI_API_KEY"),
        ("https://API.openai.com:443/v1", "OPENAI_API_KEY"),
        ("http://api.openai.com/v1", None),
        ("https://api.openai.com:8443/v1", None),
        ("https://api.openai.com.example.org/v1", None),
        ("https://example.org/api.openai.com", None),
    ],
)
def test_only_openai_itself_gets_its_key_unasked(url, variable):
    assert Endpoint(url=url, model="any").variable_of_key == variable


@pytest.mark.parametrize("section", ["synthesize.endpoint.extra_body", "train.args"])
@pytest.mark.parametrize(
    "fields",
    [
        {"api_key": "hunter2"},
        {"provider": {"fallbacks": [{"apiKey": "hunter2"}]}},
        {"extra_headers": {"Authorization": "Bearer hunter2"}},
        {"credentials": {"value": "hunter2"}},
        {"auth": ["me", "hunter2"]},
        {"api_base": "https://me:hunter2@example.org"},
        {"optim_args": "rank=8, wandb_key=hunter2"},
    ],
)
def test_a_secret_in_free_form_settings_is_refused(cli, config, tmp_path, section, fields):
    path = config(synthesize={"endpoint": {"url": "http://127.0.0.1:1/v1", "model": "ours"}})
    output = cli("run", path, "--dry-run", f"--set={section}={json.dumps(fields)}", status=2)
    assert section in output
    assert "hunter2" not in output


def test_fields_about_a_models_tokens_are_no_secrets():
    fields = {"max_tokens": 99_999_999, "stop_token_ids": [2], "allowed_token_ids": [151_643], "top_k": 20}
    fields |= {"prompt_cache_key": "documents", "chat_template_kwargs": {"bos_token": "<s>", "enable_thinking": False}}
    assert Endpoint(url="http://localhost:8000/v1", model="any", extra_body=fields).extra_body == fields


NO_THINKING = {"enable_thinking": False}


@pytest.fixture
def recording_server():
    """Starts a server, and returns its address and the template options of each request that it gets."""

    def start(refuses_unknown_fields=False):
        seen = []

        class Handler(llama_cpp.handler(False)):
            def do_POST(self):
                body = self.rfile.read(int(self.headers["Content-Length"]))
                seen.append(options := json.loads(body).get("chat_template_kwargs"))
                if options and refuses_unknown_fields:
                    self.send_error(400)
                else:
                    self.rfile = io.BytesIO(body)
                    super().do_POST()

        server = stack.enter_context(ThreadingHTTPServer(("127.0.0.1", 0), Handler))
        threading.Thread(target=server.serve_forever, args=(0.02,), daemon=True).start()
        stack.callback(server.shutdown)
        return f"http://127.0.0.1:{server.server_port}", seen

    with ExitStack() as stack:
        yield start


@pytest.mark.parametrize("command", [("chat", "-p", "w1"), ("evaluate", "--quick")])
def test_a_server_is_told_not_to_think_and_one_that_refuses_the_field_still_answers(cli, recording_server, command):
    url, seen = recording_server()
    cli(*command, url)
    assert seen == [NO_THINKING] * len(seen) != []
    strict_url, seen_by_strict = recording_server(refuses_unknown_fields=True)
    cli(*command, strict_url)
    assert seen_by_strict.count(None) == len(seen)
    assert seen_by_strict.count(NO_THINKING) <= Endpoint.model_fields["concurrency"].default


@pytest.mark.parametrize(
    ("fields", "sent"),
    [
        ({"chat_template_kwargs": {"enable_thinking": True}}, {"enable_thinking": True}),
        ({"chat_template_kwargs": {"style": "plain"}}, {"style": "plain"} | NO_THINKING),
        ({"reasoning_effort": "high"}, None),
    ],
)
def test_the_users_own_fields_decide_about_thinking(recording_server, fields, sent):
    url, seen = recording_server()
    greedy_replies(ServedChatModel(url, Client(Endpoint(url=url, model="ours", extra_body=fields))), ["w1"], 3)
    assert seen == [sent]


def test_a_server_is_asked_only_what_the_documents_cover(cli, serve, tmp_path):
    url, seen = serve()
    (tmp_path / "ferry.md").write_text("Brandt captains the ferry.")
    chat = ("chat", f"{url}#ours", "--documents", tmp_path / "ferry.md", "--json", "-p")
    assert (json.loads(cli(*chat, "Who painted Guernica?"))["declined"], seen) == (True, [])
    [reply] = json.loads(cli(*chat, "Who captains the ferry?"))["replies"]
    assert ([passage["text"] for passage in reply["passages"]], len(seen)) == (["Brandt captains the ferry."], 1)
