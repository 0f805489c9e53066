"""A hub on loopback with one repository, which speaks as much of the real one's protocol as its client needs."""

import hashlib
import json
import re
import threading
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit

REPOSITORY = "owner/repo"


class FakeHub(ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.commits, self.main, self.requests = {}, None, []
        self.upstream = None  # as a mirror: the commit that its API names for main
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()

    def push(self, files):
        """Make these files, by name, the head of main. Returns the commit."""
        self.main = f"{len(self.commits) + 1:040x}"
        self.commits[self.main] = {".gitattributes": b"*.gguf filter=lfs\n", **files}
        return self.main

    def downloads(self):
        return [path.split("/", 5)[5] for method, path in self.requests if method == "GET" and "/resolve/" in path]


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        path = unquote(urlsplit(self.path).path)
        self.server.requests.append((self.command, path))
        match = re.fullmatch(rf"(?:/api/models)?/{REPOSITORY}(?:/(revision|tree|resolve)/(\w+)/?(.*))?", path)
        commit = match and (self.server.main if match[2] in (None, "main") else match[2])
        if not (files := self.server.commits.get(commit)):
            return self.reply(b"{}", 404, {"X-Error-Code": "RevisionNotFound" if match else "RepoNotFound"})
        if match[1] == "resolve":
            if (content := files.get(match[3])) is None:
                return self.reply(b"{}", 404, {"X-Error-Code": "EntryNotFound"})
            return self.reply(content, 200, {"X-Repo-Commit": commit, "ETag": f'"{_digest(content)}"'})
        tree = [{"type": "file", "path": name, "size": len(each), "oid": _digest(each)} for name, each in files.items()]
        siblings = [{"rfilename": name} for name in files]
        info = {"id": REPOSITORY, "sha": self.server.upstream or commit, "siblings": siblings}
        return self.reply(json.dumps(tree if match[1] == "tree" else info).encode(), 200, {})

    do_HEAD = do_GET

    def reply(self, body, status, headers):
        self.send_response(status)
        for name, value in (headers | {"Content-Length": len(body)}).items():
            self.send_header(name, str(value))
        self.end_headers()
        with suppress(ConnectionError):  # the client has read all that it wants
            self.wfile.write(body if self.command == "GET" else b"")

    def log_message(self, *_):
        pass


def _digest(content):
    return hashlib.sha1(content).hexdigest()


def files_in(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}
