"""A loopback server with the part of the Hugging Face hub's API that an upload uses."""

import base64
import json
import re

from tests.server import Handler, Server

TOKEN = "a-made-up-token"
USER = "me"


class StandInHub(Server):
    def __init__(self):
        super().__init__()
        self.RequestHandlerClass = HubHandler
        self.repositories = {}  # by name: {"private": bool, "files": {path: content}}
        self.large_files = {}  # content by hash
        self.requests = []


class HubHandler(Handler):
    def do_GET(self):
        name = self.path.removeprefix("/api/models/").partition("?")[0]
        if not (repository := self.server.repositories.get(name)):
            return self.reply_json(404, error="Repository not found")
        siblings = [{"rfilename": path} for path in repository["files"]]
        self.reply_json(200, id=name, private=repository["private"], siblings=siblings)

    def do_PUT(self):
        self.server.large_files[self.path.removeprefix("/storage/")] = self.read_body()
        self.reply_json(200)

    def do_POST(self):
        body = self.read_body()
        self.server.requests.append(self.path)
        if self.headers.get("Authorization") != f"Bearer {TOKEN}":
            return self.reply_json(401, error="Invalid credentials")
        if self.server.faults:
            return self.reply_json(self.server.faults.pop(0), error="A fault")
        if self.path == "/api/repos/create":
            return self.create(json.loads(body))
        if commit := re.fullmatch("/api/models/(.+)/commit/main", self.path):
            return self.commit(commit[1], map(json.loads, body.splitlines()))
        if self.path.endswith("/preupload/main"):
            paths = [file["path"] for file in json.loads(body)["files"]]
            modes = {path: "lfs" if path.endswith((".safetensors", ".bin")) else "regular" for path in paths}
            files = [{"path": path, "uploadMode": mode, "shouldIgnore": False} for path, mode in modes.items()]
            return self.reply_json(200, files=files)
        if self.path.endswith("/info/lfs/objects/batch"):
            objects = json.loads(body)["objects"]
            for item in objects:
                item["actions"] = {"upload": {"href": f"{self.server.url}/storage/{item['oid']}"}}
            return self.reply_json(200, transfer="basic", objects=objects)
        self.reply_json(200 if self.path == "/api/validate-yaml" else 404)

    def create(self, request):
        name = f"{request['organization'] or USER}/{request['name']}"
        exists = name in self.server.repositories
        is_private = request.get("private") or request.get("visibility") == "private"
        self.server.repositories.setdefault(name, {"private": is_private, "files": {}})
        self.reply_json(409 if exists else 200, url=f"{self.server.url}/{name}")

    def commit(self, name, operations):
        files = self.server.repositories[name]["files"]
        for operation in operations:
            value = operation["value"]
            if operation["key"] == "file":
                files[value["path"]] = base64.b64decode(value["content"])
            elif operation["key"] == "lfsFile":
                files[value["path"]] = self.server.large_files[value["oid"]]
        self.reply_json(200, commitUrl=f"{self.server.url}/{name}/commit/{'c' * 40}", commitOid="c" * 40)

    def read_body(self):
        return self.rfile.read(int(self.headers["Content-Length"]))

    def reply_json(self, status, **document):
        self.reply(status, json.dumps(document).encode(), {"Content-Type": "application/json"})
