"""A download that ends within a time and a size, whatever the server does."""

import asyncio
import ssl
from concurrent.futures import ThreadPoolExecutor
from functools import cache

import httpx

from vlmcore.errors import InputError, describe

DOWNLOAD_SECONDS = 60
MAX_REDIRECTS = 10


class DownloadError(InputError):
    """Its message is the cause alone, without the address."""


def download(address: str, max_bytes: int) -> bytes:
    # A socket's timeout starts anew with each byte. Only a coroutine can be stopped as a whole.
    getting = asyncio.wait_for(_get(address, max_bytes), DOWNLOAD_SECONDS)
    with ThreadPoolExecutor(1) as thread:  # a notebook's own thread already runs a loop
        try:
            return thread.submit(asyncio.run, getting).result()
        except DownloadError:
            raise
        except TimeoutError:
            raise DownloadError(f"it is past the limit of {DOWNLOAD_SECONDS} s") from None
        except Exception as error:  # httpx passes on many kinds, from sockets, TLS and proxies
            # The library's own message can repeat a password that the address holds.
            cause = type(error).__name__ if "@" in address else describe(error)
            raise DownloadError(cause) from None


async def _get(address: str, max_bytes: int) -> bytes:
    headers = {"Accept-Encoding": "identity", "User-Agent": "vlmflow"}
    async with httpx.AsyncClient(verify=_certificates(), timeout=None, headers=headers) as client:
        request = client.build_request("GET", address)
        # httpx would read each redirect's body whole, so they are followed here.
        for _ in range(MAX_REDIRECTS + 1):
            response = await client.send(request, stream=True)
            try:
                if response.next_request is None:
                    return await _body(response, max_bytes)
                request = response.next_request
            finally:
                await response.aclose()
    raise DownloadError(f"it is past the limit of {MAX_REDIRECTS} redirects")


async def _body(response: httpx.Response, max_bytes: int) -> bytes:
    if not response.is_success:
        raise DownloadError(f"HTTP Error {response.status_code}: {response.reason_phrase}")
    announced, content = int(response.headers.get("Content-Length", 0)), bytearray()
    async for chunk in response.aiter_raw():
        content += chunk
        if max(announced, len(content)) > max_bytes:
            raise DownloadError(f"it is past the limit of {max_bytes // 2**20} MiB")
    return bytes(content)


@cache
def _certificates() -> ssl.SSLContext:
    """The system's, which hold a company's own."""
    return ssl.create_default_context()
