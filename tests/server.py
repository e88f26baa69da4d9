"""A loopback HTTP server with range requests, injectable faults, and the part of the hub's API for data files."""

import hashlib
import json
import re
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit

PAGE_SIZE = 2  # entries per page of a listing


class Server(ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.files = {}  # content by URL path
        self.faults = []  # one for each coming download: None, an HTTP status, or ("cut", bytes to send)
        self.supports_ranges = True  # whether Range headers are honoured
        self.downloads = []  # the path and Range header of each download

    def __enter__(self):
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()
        return self

    def __exit__(self, *error):
        self.shutdown()
        self.server_close()

    def add_hub_file(self, repository, name, content, revision="main"):
        """Serve `content` as the file `name` of a data set on the hub."""
        self.files[f"/datasets/{repository}/resolve/{revision}/{name}"] = content


class Handler(BaseHTTPRequestHandler):
    def log_message(self, *args):
        pass

    def do_HEAD(self):
        self.do_GET()

    def do_GET(self):
        url = urlsplit(self.path)
        if tree := re.fullmatch(r"/api/datasets/([^/]+/[^/]+)/tree/([^/]+)/?(.*)", url.path):
            return self.send_listing(*map(unquote, tree.groups()), url)
        if dataset := re.fullmatch(r"/api/datasets/([^/]+/[^/]+)(/revision/main)?", url.path):
            return self.reply(200, json.dumps({"id": dataset[1], "sha": "c" * 40}).encode())
        path = re.sub("/resolve/c{40}/", "/resolve/main/", unquote(url.path))
        content = self.server.files.get(path)
        if content is None:
            return self.reply(404, b"")
        etag = f'"{hashlib.sha256(content).hexdigest()}"'
        byte_range = self.headers.get("Range")
        headers = {"ETag": etag, "X-Repo-Commit": "c" * 40}
        if self.command == "HEAD":
            return self.reply(200, content, headers)
        self.server.downloads.append((path, byte_range))
        fault = self.server.faults.pop(0) if self.server.faults else None
        if isinstance(fault, int):
            return self.reply(fault, b"")
        is_resumed = byte_range and self.server.supports_ranges and self.headers.get("If-Range", etag) == etag
        start = int(byte_range[len("bytes=") : -1]) if is_resumed else 0
        if is_resumed and start >= len(content):
            return self.reply(416, b"")
        self.reply(206 if is_resumed else 200, content[start:], headers, cut_after=fault[1] if fault else None)

    def send_listing(self, repository, revision, folder, url):
        root = f"/datasets/{repository}/resolve/{revision}/"
        files = {path.removeprefix(root): data for path, data in self.server.files.items() if path.startswith(root)}
        entries = [
            {"type": "file", "path": name, "size": len(data), "oid": "0"}
            | {"lfs": {"oid": hashlib.sha256(data).hexdigest(), "size": len(data), "pointerSize": 1}}
            for name, data in files.items()
            if name.rpartition("/")[0] == folder
        ]
        descendants = [name.removeprefix(folder).lstrip("/") for name in files if name.startswith(folder)]
        children = {name.partition("/")[0] for name in descendants}
        subfolders = {f"{folder}/{name}".lstrip("/") for name in children} - files.keys()
        entries += [{"type": "directory", "path": path, "oid": "0"} for path in sorted(subfolders)]
        start = int(url.query.partition("cursor=")[2] or 0)
        next_page = f'<{self.server.url}{url.path}?cursor={start + PAGE_SIZE}>; rel="next"'
        headers = {"Link": next_page} if len(entries) > start + PAGE_SIZE else {}
        if not entries:
            return self.reply(404, b'{"error": "Repository not found"}')
        self.reply(200, json.dumps(entries[start : start + PAGE_SIZE]).encode(), headers)

    def reply(self, status, body, headers=None, cut_after=None):
        self.send_response(status)
        for name, value in ({"Content-Length": len(body)} | (headers or {})).items():
            self.send_header(name, value)
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(body[:cut_after])
