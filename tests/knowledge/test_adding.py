"""`max-evol knowledge`, with files and with a server of its own on the loopback address."""

import json
import os
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
from typer.testing import CliRunner

from max_evol.cli import app
from max_evol.knowledge import documents, markup
from max_evol.knowledge.passages import LONGEST, pieces

PAGES = {
    ".md": "---\nkernel: python\n---\n(kernel)=\n# Walrus\n\nTusks.\n\n"
    "```python\n# a comment\n```\nOtter\n---\nShells.",
    ".rst": ".. _label:\n\n======\nWalrus\n======\nTusks.\n\n::\n\n  # a comment\n\n"
    ".. toctree::\n\n   kernel\n\nOtter\n-----\n\n.. note::\n   Shells.\n",
    ".html": "<nav>kernel</nav><main><script>kernel()</script>"
    "<h1>Walrus<a class=headerlink>#</a></h1>"
    "<p>Tusks.</p><pre><span>#</span> a comment</pre><h2>Otter</h2><p>Shells.</main>",
}
JAX, TRITON = "/jax-ml/jax/jax-v0.11.2/docs/", "/triton-lang/triton/v3.6.0/docs/"
MANUALS = {
    JAX + "pallas/index.rst": "Pallas\n======\n.. toctree::\n  :maxdepth: 2\n\n  start\n"
    "  TPU <tpu/index>\n  ../elsewhere\n  http://127.0.0.1:9/x\n",
    JAX + "pallas/start.md": "# Start\nA walrus.",
    JAX + "pallas/tpu/index.md": "```{toctree}\n:hidden:\ndetails\n../index\n```\n",
    JAX + "pallas/tpu/details.rst": "Details\n=======\nAn otter.",
    TRITON + "index.rst": ".. toctree::\n\n   generated/index\n   guide\n",
    TRITON + "guide.rst": "Guide\n=====\nA narwhal.",
}


@pytest.fixture
def site():
    """`pages` maps a path to text, or to a status, headers and bytes."""

    class Handler(BaseHTTPRequestHandler):
        def log_message(self, *_): ...

        def do_GET(self):
            server.asked.append(self.path)
            page = server.pages.get(self.path.partition("?")[0], (404, {}, b""))
            plain = isinstance(page, str) and (200, {"Content-Type": "text/plain"}, page.encode())
            status, headers, body = plain or page
            self.send_response(status)
            for name, value in ({"Content-Length": len(body)} | headers).items():
                self.send_header(name, str(value))
            self.end_headers()
            self.wfile.write(body)

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.pages, server.asked = {}, []
        server.url = f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()


@pytest.fixture
def knowledge(small, monkeypatch):
    monkeypatch.setenv("no_proxy", "127.0.0.1")

    def run(*arguments, code=0):
        done = CliRunner().invoke(app, ["knowledge", *map(str, arguments)], catch_exceptions=False)
        assert done.exit_code == code, done.output
        return json.loads(done.stdout)["hits"] if "--json" in arguments else done.output

    return run


@pytest.mark.parametrize("suffix", PAGES)
def test_each_format_is_split_at_its_headings(suffix):
    sections = {
        title: text for title, text in markup.READERS[suffix](PAGES[suffix]) if text.strip()
    }
    assert list(sections) == ["Walrus", "Otter"]
    assert "# a comment" in sections["Walrus"]
    assert "Shells." in sections["Otter"]
    assert "kernel" not in str(sections)


@pytest.mark.parametrize("text", ["word " * 2000, "x" * 5000, "a line\n" * 900, "para.\n\n" * 900])
def test_long_text_is_cut_and_none_is_lost(text):
    cut = list(pieces(text))
    assert max(map(len, cut)) <= LONGEST
    assert "".join("".join(cut).split()) == "".join(text.split())


def test_a_folder_is_added_replaced_and_removed(knowledge, tmp_path):
    folder = tmp_path / "wiki"
    (folder / ".git").mkdir(parents=True)
    (folder / ".git/hidden.md").write_text("narwhal")
    (folder / "wide.md").write_text("# Seals\r\nA café \x1b[2J walrus.", encoding="utf-16")
    (folder / "binary.html").write_bytes(b"\0\1\2")
    os.mkfifo(folder / "pipe.md")
    assert knowledge("add", folder).count("skipped") == 2
    shown = knowledge("search", "walrus", "narwhal")
    assert "1. Seals  [wiki/wide.md]\n   A café \\x1b[2J walrus." in shown
    assert "2." not in shown
    (folder / "wide.md").write_text("An otter.")
    knowledge("add", folder)
    assert "Nothing matches" in knowledge("search", "walrus")
    assert f"1  {folder}" in knowledge("list")
    knowledge("remove", folder)
    assert knowledge("search", "otter", "--json") == []
    assert "was not added" in knowledge("remove", folder, code=2)


def test_a_url_is_added_without_its_secrets(knowledge, site, home):
    html = (200, {"Content-Type": "text/html; charset=latin-1"}, b"<h1>Caf\xe9</h1>A walrus.")
    site.pages = {"/old": (302, {"Location": "/new.md"}, b""), "/new.md": html}
    knowledge("add", site.url.replace("//", "//me:hunter2@") + "/old?token=hunter2")
    (hit,) = knowledge("search", "walrus", "--json")
    assert (hit["title"], hit["source"]) == ("Café", site.url + "/old")
    assert not any(b"hunter2" in path.read_bytes() for path in home.rglob("*.json"))


@pytest.mark.parametrize(
    ("page", "code", "problem"),
    [
        ((404, {}, b""), 2, "not found"),
        ((503, {}, b""), 3, "answered 503"),
        ((200, {"Content-Type": "application/pdf"}, b"%PDF"), 2, "application/pdf"),
        ((302, {"Location": "/page"}, b""), 3, "redirects"),
        ((200, {"Content-Type": "text/html", "Content-Length": 99}, b"cut"), 3, "be reached"),
        ("walrus " * 200, 2, "larger than"),
        (" \n", 2, "holds no text"),
    ],
)
def test_a_bad_page_is_refused(knowledge, site, monkeypatch, home, page, code, problem):
    monkeypatch.setattr(documents, "MAX_BYTES", 1000)
    site.pages = {"/good": "An otter.", "/page": page}
    assert problem in knowledge("add", site.url + "/good", site.url + "/page", code=code)
    assert list(home.glob("knowledge/shelves/*")) == []


def test_a_bad_place_is_refused(knowledge, tmp_path):
    (tmp_path / "paper.pdf").touch()
    assert "no such file" in knowledge("add", tmp_path / "gone.md", code=2)
    assert "is not Markdown" in knowledge("add", tmp_path / "paper.pdf", code=2)
    assert "not an http" in knowledge("add", (tmp_path / "paper.pdf").as_uri(), code=2)
    assert "cannot be 'cpu'" in knowledge("search", "x", "--target", "cpu", code=2)


def test_sync_follows_the_contents_of_the_installed_releases(knowledge, site, small):
    site.pages = MANUALS
    knowledge("sync", "--mirror", site.url)
    assert all(path.startswith((JAX + "pallas/", TRITON)) for path in site.asked)
    assert len(site.asked) == len(set(site.asked))
    everything = ("search", "walrus otter narwhal", "--json")
    assert {hit["title"] for hit in knowledge(*everything)} == {"Start", "Details", "Guide"}
    assert {hit["title"] for hit in knowledge(*everything, "--target", "gpu")} == {"Start", "Guide"}

    site.pages = MANUALS | {JAX + "pallas/tpu/index.md": (500, {}, b"")}
    assert "answered 500" in knowledge("sync", "--mirror", site.url, code=3)
    assert len(knowledge(*everything)) == 3

    small["jax"] = "0.12.1.dev7+abc"
    assert "for another version" in knowledge("search", "walrus")
    assert [hit["title"] for hit in knowledge(*everything)] == ["Guide"]
    assert "jax-v0.12.1/docs has no" in knowledge("sync", "--mirror", site.url, code=3)
