"""A Prefect notification block that posts to a server of the test's own."""

from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, HTTPServer
from threading import Thread
from uuid import uuid4


@contextmanager
def webhook(prefect):
    """Yields the block's name, and the list of what it has been sent."""
    messages = []

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            messages.append(self.rfile.read(int(self.headers["Content-Length"])).decode())
            self.send_response(204)
            self.end_headers()

    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        kind = prefect.get("/block_types/slug/custom-webhook")["id"]
        schemas = prefect.post(
            "/block_schemas/filter", block_schemas={"block_type_id": {"any_": [kind]}}
        )
        name = f"test-{uuid4().hex}"
        data = {
            "name": name,
            "url": f"http://127.0.0.1:{server.server_port}/",
            "json_data": {"subject": "{{subject}}", "body": "{{body}}"},
        }
        prefect.post(
            "/block_documents/",
            name=name,
            data=data,
            block_type_id=kind,
            block_schema_id=schemas[0]["id"],
        )
        Thread(target=server.serve_forever).start()
        try:
            yield f"custom-webhook/{name}", messages
        finally:
            server.shutdown()
