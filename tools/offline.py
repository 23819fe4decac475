"""Lets a test run a program as on a machine without a network."""

import contextlib
import socket
from collections.abc import Iterator


@contextlib.contextmanager
def refusing_downloads() -> Iterator[dict[str, str]]:
    """Environment variables under which every download is refused at once."""
    with socket.socket() as closed:  # bound but not listening
        closed.bind(("127.0.0.1", 0))
        proxy = f"http://127.0.0.1:{closed.getsockname()[1]}"
        variables = {"http_proxy": proxy, "https_proxy": proxy, "no_proxy": ""}
        yield variables | {name.upper(): value for name, value in variables.items()}
