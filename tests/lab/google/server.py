"""The HTTP side of the stand-in: tokens, validation, faults, and the metadata server."""

import json
import threading
import traceback
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qsl, urlsplit

from .discovery import Invalid, route


class Refusal(Exception):
    def __init__(self, status, reason, message):
        self.reply = Reply(
            status, {"error": {"code": status, "message": message, "errors": [{"reason": reason, "message": message}]}}
        )


class Hangup(Exception):
    """The connection closes with no reply."""


@dataclass
class Reply:
    status: int = 200
    body: object = b""
    headers: dict = field(default_factory=dict)


@dataclass
class Request:
    id: str
    path: dict
    query: dict
    body: dict
    data: bytes
    headers: object
    caller: object = None  # the guest whose token this is, or None for the user


def not_found(what):
    return Refusal(404, "notFound", f"The resource '{what}' was not found")


def page(items, request, size):
    """One page of a list, and the field that leads to the next."""
    first = int(request.query.get("pageToken", 0))
    return items[first : first + size], {"nextPageToken": str(first + size)} if first + size < len(items) else {}


def serve(cloud, listener):
    """Answers on a socket that was opened inside the lab's network."""
    server = ThreadingHTTPServer(listener.getsockname(), _Handler, bind_and_activate=False)
    server.socket.close()
    server.socket, server.cloud = listener, cloud
    server.handle_error = lambda *_: None  # clients are killed on purpose; the stand-in's own faults are kept below
    threading.Thread(target=server.serve_forever, args=(0.05,), daemon=True).start()
    return server


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"

    def log_message(self, *_):
        pass

    def answer(self):
        cloud = self.server.cloud
        length = int(self.headers.get("Content-Length", 0))
        data = self.rfile.read(length)
        try:
            if len(data) < length:
                raise Hangup
            reply = self._reply(cloud, data)
        except Refusal as refusal:
            reply = refusal.reply
        except Invalid as invalid:
            cloud.complaints.append(f"{self.command} {self.path}: {invalid}")
            reply = Refusal(400, "invalid", str(invalid)).reply
        except Hangup:
            self.close_connection = True
            return
        except Exception:
            cloud.complaints.append(traceback.format_exc())
            reply = Refusal(400, "invalid", "the stand-in failed").reply
        body = reply.body if isinstance(reply.body, bytes) else json.dumps(reply.body).encode()
        self.send_response(reply.status)
        for key, value in ({"Content-Length": len(body), "Content-Type": "application/json"} | reply.headers).items():
            self.send_header(key, str(value))
        self.end_headers()
        self.wfile.write(body)

    do_GET = do_POST = do_PUT = do_PATCH = do_DELETE = answer

    def _reply(self, cloud, data):
        url = urlsplit(self.path)
        query = dict(parse_qsl(url.query))
        if url.path.startswith("/computeMetadata/") or url.path == "/":
            if self.headers.get("Metadata-Flavor") != "Google":
                raise Refusal(403, "forbidden", "Missing Metadata-Flavor:Google header")
            text = cloud.metadata(self.client_address[0], url.path.removeprefix("/computeMetadata/v1/"), data.decode())
            return Reply(200, text.encode(), {"Metadata-Flavor": "Google"})
        caller = cloud.authenticate(self.headers.get("Authorization", "").removeprefix("Bearer "))
        if "upload_id" in query:  # the discovery document leaves out the second half of a resumable upload
            return cloud.handle(Request("storage.objects.chunk", {}, query, {}, data, self.headers, caller))
        method, path = route(self.command, url.path)
        body = json.loads(data) if data and query.get("uploadType") != "media" else {}
        checked = {key: value for key, value in query.items() if key not in cloud.tolerated}
        if query.get("alt") == "media":
            del checked["alt"]
        method.check_request(path, checked, body)
        reply = cloud.handle(Request(method.id, path, query, body, data, self.headers, caller))
        if isinstance(reply, Reply):
            return reply
        method.check_reply(reply)
        return Reply(200, reply)
