"""Use the real console over HTTP, as a browser without scripts would."""

import html
import os
import re
from pathlib import Path
from tempfile import mkdtemp

import httpx2

from testbed.hosts import TOOLS
from testbed.linux import on_network_of
from tests.harness import PATIENCE_S, until


def open_console(user, *words):
    env = {} if user.bed else _without_this_machine_s_clusters(user)
    path = Path(mkdtemp(dir=user.home.parent), "errors")  # a pipe would fill with the debug log
    with path.open("w") as errors:
        process = user.start("ui", "--port", "0", "--debug", *words, env=env, stderr=errors)
    process.errors, process.bed = path, user.bed
    address = process.stdout.readline().strip()
    assert address, path.read_text()
    return address, process


def _without_this_machine_s_clusters(user):
    """The console asks every scheduler whose client it finds, and those are not the test's."""
    names = {name for tool in TOOLS.values() for name in tool}
    folders = [Path(folder) for folder in user.env["PATH"].split(":")]
    for at, folder in enumerate(folders):
        if any((folder / name).exists() for name in names):
            folders[at] = Path(mkdtemp(dir=user.home.parent))
            for name in {*os.listdir(folder)} - names:
                (folders[at] / name).symlink_to(folder / name)
    path = ":".join(map(str, folders))
    return {"PATH": path, "KUBECONFIG": user.env.get("KUBECONFIG", "/nowhere")}


class Page:
    def __init__(self, response):
        self.status, self.html, self.headers = response.status_code, response.text, response.headers
        self.text = _plain(self.html)

    def links(self, text):
        found = re.findall(r'<a [^>]*href="([^"]*)"[^>]*>(.*?)</a>', self.html, re.S)
        return [html.unescape(link) for link, label in found if _plain(label) == text]

    def errors(self):
        """What stands beside each field, by the field's id."""
        found = re.findall(r'data-notes="([^"]*)">\s*<p class="error">(.*?)</p>', self.html, re.S)
        return {field: _plain(error) for field, error in found}

    def typed(self, name):
        pattern = rf'<input[^>]* name="{name}"[^>]* value="([^"]*)"|name="{name}"[^>]*>\n([^<]*)</t'
        return html.unescape("".join(re.search(pattern, self.html).groups("")))

    def rows(self, kind):
        return [int(number) for number in re.findall(rf'<tr id="{kind}-(\d+)"', self.html)]


class _InPool(httpx2.HTTPTransport):
    """Reaches a console that runs in a pool, which has a network of its own."""

    def __init__(self, bed):
        super().__init__()
        self._pid = bed.hosts[bed.pool.hostname]

    def handle_request(self, request):
        with on_network_of(self._pid):
            return super().handle_request(request)


class Visitor:
    def __init__(self, address, process):
        self.address, self.process = address, process
        self.origin, _, self.token = address.partition("/?token=")
        transport = _InPool(process.bed) if process.bed else None
        self.http = httpx2.Client(
            base_url=self.origin, trust_env=False, timeout=PATIENCE_S, transport=transport
        )
        self.root = re.search(r"Path=(.*?);", self.http.get(address).headers["set-cookie"])[1]

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.http.close()

    def fetch(self, path, **query):
        path = path if path.startswith(self.root) else self.root + path
        return self.http.get(path, params=query or None)

    def get(self, path, **query):
        return Page(self.fetch(path, **query))

    def post(self, path, form=None, **options):
        options = {"headers": {"Origin": self.origin}, "follow_redirects": True, **options}
        return Page(self.http.post(self.root + path, data=form, **options))

    def until(self, path, text, **query):
        def shown():
            page = self.get(path, **query)
            return page if text in page.text else None

        return until(shown, f"{path} to show {text!r}")


def _plain(markup):
    return " ".join(html.unescape(re.sub(r"<[^>]*>", " ", markup)).split())
