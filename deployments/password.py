"""The password in front of `serve`'s two servers, and the links that sign a browser in.

A link has a token that stands for the password until `serve` ends. So a tab that is left open
gives nothing of use to whatever takes the port next. It is kept in no cookie, which a browser
would send to every other port of the machine too.
"""

import os
from base64 import b64encode
from secrets import compare_digest

from starlette.datastructures import MutableHeaders
from starlette.responses import HTMLResponse, PlainTextResponse
from starlette.types import ASGIApp, Receive, Scope, Send

from vlmflow.tasks.services.access import PASSWORD_VARIABLE, USER
from vlmflow.tasks.services.addresses import SIGN_IN, TOKEN_VARIABLE

# Prefect's UI sends what it finds under the first key. Its pages have 10 rows unless told, and
# the recipes' forms would fill the first.
_INTO_PREFECT = f"""
localStorage.setItem("prefect-password", btoa("{USER}:" + token));
if (Number(localStorage.getItem("prefect-page-size")) <= 10)
  localStorage.setItem("prefect-page-size", "50");
location.replace("v2/deployments");
"""
# A browser goes on sending what one request has signed in with.
_INTO_MLFLOW = f"""
const request = new XMLHttpRequest();
request.open("GET", "version", true, "{USER}", token);
request.onloadend = () => location.replace(".");
request.send();
"""


def guard_prefect(app: ASGIApp) -> ASGIApp:
    """Prefect asks for the password itself, for its API and its websockets."""
    return _with_sign_in(app, _INTO_PREFECT)


def mlflow_app() -> ASGIApp:
    """For `mlflow server --app-name vlmflow`."""
    from mlflow.server.fastapi_app import app

    return guard_mlflow(app)


def guard_mlflow(app: ASGIApp) -> ASGIApp:
    password = os.environ[PASSWORD_VARIABLE]  # empty under `serve --open`
    unknown = PlainTextResponse(
        f"Open the link that `vlmflow serve` gave, or sign in as {USER}.",
        401,
        {"WWW-Authenticate": 'Basic realm="vlmflow", charset="UTF-8"'},
    )
    foreign = PlainTextResponse("Another site's page may not call this server.", 403)

    async def guarded(scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "lifespan" and scope["path"] != "/health":
            headers = MutableHeaders(scope=scope)
            # MLflow trusts a page on any port of loopback, and no other, not even its own.
            if "origin" in headers and headers["origin"].partition("://")[2] != headers.get("host"):
                return await foreign(scope, receive, send)
            del headers["origin"]
            if password and not _gives(headers, password):
                return await unknown(scope, receive, send)
        return await app(scope, receive, send)

    return _with_sign_in(guarded, _INTO_MLFLOW)


def _with_sign_in(app: ASGIApp, script: str) -> ASGIApp:
    password, token = os.environ[PASSWORD_VARIABLE], os.environ.get(TOKEN_VARIABLE)
    page = HTMLResponse(f"<script>const token = location.hash.slice(1);{script}</script>")

    async def signing_in(scope: Scope, receive: Receive, send: Send) -> None:
        if token and scope["type"] == "http":
            if scope["path"] == SIGN_IN:
                return await page(scope, receive, send)
            if _gives(headers := MutableHeaders(scope=scope), token):
                headers["authorization"] = _basic(password)
        return await app(scope, receive, send)

    return signing_in


def _gives(headers: MutableHeaders, secret: str) -> bool:
    given = headers.get("authorization", "")
    return compare_digest(given.encode("latin-1"), _basic(secret).encode())


def _basic(secret: str) -> str:
    return f"Basic {b64encode(f'{USER}:{secret}'.encode()).decode()}"
