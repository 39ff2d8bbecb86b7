import json
import os
import re
import socket
import time
from pathlib import Path

import httpx2
import pytest

import gpulane.web
from gpulane.web.app import PAGES
from gpulane.web.guard import BODY_BYTES
from gpulane.web.unsent import KEPT_S
from tests.web.visitor import Page, Visitor, open_console

ROUTES = [
    (method, re.sub(r"\{\w+\}", "1", route.path))
    for page in PAGES
    for route in page.ROUTES
    for method in route.methods - {"HEAD"}
]
MARKUP = "<script>alert(1)</script><img src=x>\"'"


def test_every_route_wants_the_token(console):
    wrong = [{}, {"params": {"token": "guess"}}, {"params": {"token": "é"}}]
    with httpx2.Client(trust_env=False, headers={"Origin": console.origin}) as stranger:
        for method, path in [*ROUTES, ("GET", "/static/frame.css"), ("GET", "/nothing")]:
            for root in ("", console.root):
                for attempt in [*wrong, {"headers": {"Cookie": "gpulane=guess"}}]:
                    response = stranger.request(method, console.origin + root + path, **attempt)
                    assert response.status_code == 403, (method, path)
                    assert console.root not in response.text + str(response.headers)
    assert console.get("/static/frame.css").status == 200


def test_each_console_has_its_own_token_and_keeps_it_out_of_its_pages(user, console):
    with Visitor(*open_console(user)) as second:
        assert second.token != console.token and second.root != console.root
        assert second.http.get(f"/?token={console.token}").status_code == 403
    first = console.http.get(console.address)
    assert console.token not in first.text
    assert f"Path={console.root}; HttpOnly; SameSite=Strict" in first.headers["set-cookie"]


def test_other_hosts_and_origins_are_refused_even_with_the_token(user, console):
    for host in ("example.org", "localhost.example.org", "127.0.0.1.example.org:80", ""):
        assert console.http.get(console.address, headers={"Host": host}).status_code == 403
    assert console.http.get(console.address, headers={"Host": "localhost:9"}).status_code == 200
    for origin in ("http://example.org", "http://127.0.0.1:1", "null", None):
        headers = {"Origin": origin} if origin else {}
        assert console.post("/jobs/new", {"command": "true"}, headers=headers).status == 403
    foreign = {"Origin": "http://example.org"}
    assert console.http.get(console.address, headers=foreign).status_code == 403
    assert user.json("status") == []


def test_it_listens_on_loopback_alone(console):
    port = f":{int(console.origin.rpartition(':')[2]):04X}"
    tables = Path(f"/proc/{console.process.pid}/net").glob("tcp*")
    rows = [line.split() for table in tables for line in table.read_text().splitlines()]
    assert [row[1] for row in rows if row[1].endswith(port) and row[3] == "0A"] == [
        f"0100007F{port}"
    ]


def test_a_get_changes_nothing(user, console):
    running, failed = user.submit("--", "sleep", "600"), user.submit("--", "false")
    user.until_state(failed, "failed"), user.until_state(running, "running")
    before = user.json("status")
    for job in (running, failed):
        for _, path in ROUTES:
            page = console.get(path.replace("1", job), command="true", on="local")
            assert page.status in (200, 404), path
    assert user.json("status") == before
    assert "No results yet" in console.get("/health").text


def test_oversized_requests_are_refused(user, console):
    form = {"command": "true", "name": "x" * BODY_BYTES}
    assert console.post("/jobs/new", form).status == 413
    unannounced = (b"x" * (BODY_BYTES // 4) for _ in range(5))
    assert console.post("/jobs/new", content=unannounced).status == 413
    long_file = console.post("/jobs/new?from=file", {"pasted": "command: true\n#" + "x" * 2**20})
    assert "over the limit of 1 MiB" in long_file.errors()["form-pasted"]
    assert user.json("status") == []


def test_users_text_is_shown_as_text(user, console):
    name = MARKUP.replace("/", "")
    job = user.submit(
        *("--name", MARKUP, "--sweep", f"v={MARKUP}", "--output", "out", "--env", f"N={name}"),
        *("-c", f'echo "$v"; echo "$v" >&2; mkdir out; : >"out/$N"; exit 1 # {MARKUP}'),
    )
    user.until_state(job, "failed")
    pages = [
        console.until(f"/jobs/{job}", f"out/{name}"),
        console.get("/jobs"),
        console.get("/jobs", name=MARKUP, target=MARKUP),
        console.get(f"/jobs/{name}"),
        console.post("/jobs/new", {"command": f"</textarea>{MARKUP}", "memory": MARKUP}),
        console.post("/jobs/new/preview", {"command": MARKUP}),
        console.post("/jobs/new?from=file", {"pasted": f"{MARKUP}: 1"}),
    ]
    for page in pages:
        assert "&lt;img src=x&gt;" in page.html
        assert "<script>" not in page.html and "<img src=x" not in page.html
        assert "default-src 'none'; script-src 'self'" in page.headers["content-security-policy"]


def test_downloads_stay_among_the_jobs_own_files(user, console):
    secret = user.write("secret", "not an output")
    job = user.submit("--output", "page.html", "-c", "echo '<b>' >page.html")
    console.until(f"/jobs/{job}", "page.html 4 B")
    download = console.fetch(f"/jobs/{job}/output", name="page.html")
    assert download.content == b"<b>\n"
    assert download.headers["content-type"] == "application/octet-stream"
    assert download.headers["content-disposition"].startswith("attachment;")
    for name in (str(secret), "secret", "../environ", "../../../jobs.db", ""):
        assert console.fetch(f"/jobs/{job}/output", name=name).status_code == 404
    for path in (f"/jobs/{job}/log/..%2Fenviron", "/static/..%2Fguard.py", f"/jobs/{job}/log/tar"):
        assert console.fetch(path).status_code == 404


@pytest.mark.parametrize("folder", ["static", "templates"])
def test_nothing_is_loaded_from_outside(folder):
    for path in Path(gpulane.web.__file__).with_name(folder).iterdir():
        text = path.read_text().replace('xmlns="http://www.w3.org/2000/svg"', "")
        assert not re.search(r"https?:|[\"'(]//|innerHTML|\|\s*safe", text), path


def test_bad_arguments_get_a_clear_error(user):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        assert f"port {port} can't be used" in user.gpulane("ui", "--port", port, code=2).stderr
    assert "--port: 70000 is outside" in user.gpulane("ui", "--port", "70000", code=2).stderr
    assert "Did you mean 'local'" in user.gpulane("ui", "--on", "locl", code=2).stderr
    assert "T4:x" in user.gpulane("ui", "--simulate", "T4:x", code=2).stderr


def test_a_post_without_the_token_gets_its_own_text_back_and_changes_nothing(user, console):
    unsent = '{"form": "/jobs/new", "at": 1, "values": {"command": "planted"}}'
    form = {"command": f"</textarea>{MARKUP}", "unsent": unsent}
    key = console.fetch("/key").text
    with httpx2.Client(trust_env=False, base_url=console.origin) as stranger:
        for path in ("/0ld/jobs/new", f"{console.root}/unsent"):
            page = Page(stranger.post(path, data=form, headers={"Origin": console.origin}))
            assert page.status == 403 and page.typed("command") == form["command"]
            assert "<script>" not in page.html and key not in page.html
            assert page.headers["content-security-policy"].startswith("default-src 'none'; style")
        foreign = stranger.post("/jobs/new", data=form, headers={"Origin": "http://example.org"})
        assert "img src" not in foreign.text
        assert stranger.get("/", params={"token": key}).status_code == 403
    assert console.fetch("/unsent", form="/jobs/new").json()["values"] == {}
    assert user.json("status") == []


def test_typed_text_is_kept_privately_until_its_form_is_taken(user, console):
    def kept(path, at, form=(), **values):
        unsent = json.dumps({"form": "f", "at": at, "values": values})
        console.post(path, dict(form, unsent=unsent))
        return console.fetch("/unsent", form="f").json()["values"]

    assert kept("/unsent", 2, env="KEY=secret") == {"env": "KEY=secret"}
    assert not any(path.stat().st_mode & 0o077 for path in user.home.glob("unsent/**/*"))
    assert kept("/unsent", 1, env="overtaken") == {"env": "KEY=secret"}
    assert kept("/jobs/new", 2, {"command": "true", "time": "1"}) == {"env": "KEY=secret"}
    assert kept("/jobs/new", 3, {"command": "true"}) == {}
    assert kept("/unsent", 3, env="late") == {}
    assert console.post("/unsent", {"unsent": "[nonsense"}).status == 404

    kept("/unsent", 4, env="forgotten")
    [path] = user.home.glob("unsent/*.json")
    os.utime(path, (0, time.time() - KEPT_S - 60))
    open_console(user)
    assert not path.exists()
