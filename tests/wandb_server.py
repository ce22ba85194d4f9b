"""A stand-in for W&B's server, on loopback. It keeps all that it is sent."""

import gzip
import json
import re
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer


class _Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        if self.server.is_down:
            return  # The connection closes with no answer.
        body = gzip.decompress(body) if body[:2] == b"\x1f\x8b" else body
        answer = json.dumps(self.server.answer(self.path, body)).encode()
        self.send_response(200)
        self.send_header("Content-Type", "application/json")
        self.send_header("Content-Length", str(len(answer)))
        self.end_headers()
        self.wfile.write(answer)

    do_PUT = do_POST

    def log_message(self, *_):
        pass


class WandbServer(ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.is_down = False
        self.received = b""
        self.runs, self.history, self.exit_codes, self.views, self.files = {}, {}, {}, {}, {}
        self._lock = threading.Lock()
        threading.Thread(target=self.serve_forever, kwargs={"poll_interval": 0.01}, daemon=True).start()

    def answer(self, path, body):
        with self._lock:
            self.received += path.encode() + body
            if path.endswith("/graphql"):
                request = json.loads(body)
                operation = re.search(r"(?:query|mutation)\s+(\w+)", request["query"])
                return {"data": self._graphql(operation and operation[1], request.get("variables") or {})}
            if path.endswith("/file_stream"):
                self._stream(path.split("/")[-2], json.loads(body))
            else:
                self.files[path] = body
            return {}

    def _stream(self, run, update):
        if lines := update.get("files", {}).get("wandb-history.jsonl"):
            rows = enumerate(map(json.loads, lines["content"]), lines["offset"])
            self.history.setdefault(run, {}).update(rows)
        if update.get("complete"):
            self.exit_codes[run] = update["exitcode"]

    def _bucket(self, run):
        rows = self.history.get(run, {})
        tail = [json.dumps(rows[max(rows)])] if rows else []
        project = {"name": "capsnets", "entity": {"name": "team"}}
        counts = {"historyLineCount": len(rows), "eventsLineCount": 0, "logLineCount": 0}
        state = {"historyTail": json.dumps(tail), "eventsTail": "[]", "summaryMetrics": "{}", "config": "{}"}
        return {"id": run, "name": run, "project": project, "wandbConfig": '{"t": {}}'} | counts | state

    def _graphql(self, operation, given):
        if operation == "UpsertBucket":
            run = given.get("name") or given["id"]
            self.runs.setdefault(run, {}).update({key: value for key, value in given.items() if value})
            return {"upsertBucket": {"bucket": self._bucket(run)}}
        if operation == "RunResumeStatus":
            return {"model": {"bucket": self._bucket(given["name"]) if given["name"] in self.runs else None}}
        if operation == "CreateRunFiles":
            files = [{"name": name, "uploadUrl": f"{self.url}/{given['run']}/{name}"} for name in given["files"]]
            return {"createRunFiles": {"runID": given["run"], "uploadHeaders": [], "files": files}}
        if operation == "CreateArtifact":
            return {"createArtifact": {"artifact": {"id": "artifact", "state": "COMMITTED", "artifactSequence": {}}}}
        if operation == "ClientIDMapping":
            return {"clientIDMapping": {"serverID": "artifact"}}
        if operation == "UpsertView2":
            view = given | {"id": given.get("id") or f"view{len(self.views)}"}
            self.views[view["id"]] = view
            return {"upsertView": {"view": view}}
        if operation == "View":
            found = [{"node": view} for view in self.views.values() if view["name"] == given["viewName"]]
            return {"project": {"allViews": {"edges": found}}}
        viewer = {"id": "user", "entity": "team", "username": "user", "flags": "{}", "teams": {"edges": []}}
        return {"viewer": viewer, "project": None, "serverInfo": {"features": []}}
