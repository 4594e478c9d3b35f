import socket
from contextlib import suppress

import pytest

from tests.harness.processes import background, free_ports, wait_for
from tests.harness.tools import tool


@pytest.fixture
def memcached(tmp_path):
    """`host:port` of a real memcached with the default item limit of 1 MB."""
    (port,) = free_ports(1)

    def listens():
        with suppress(OSError), socket.create_connection(("127.0.0.1", port)):
            return True

    command = [tool("memcached"), "--listen=127.0.0.1", f"--port={port}", "--user=nobody", "--memory-limit=128"]
    with background(command, tmp_path / "memcached.log"):
        wait_for(listens, "memcached", every=0.02)
        yield f"127.0.0.1:{port}"
