"""A proxy on loopback between the operator and the tests' API server, which can go silent or answer with errors."""

import asyncio
import ssl
import threading
from contextlib import contextmanager

import aiohttp
from aiohttp import web

from tests.harness.processes import free_ports


class Proxy:
    def __init__(self, plane, token):
        (self.port,) = free_ports(1)
        self.plane = plane
        self.kubeconfig = plane.write_kubeconfig(f"proxy-{self.port}", token, f"http://127.0.0.1:{self.port}")
        self.calls = []
        """The method and path of each request."""
        self.error = None
        """The status with which to answer every request."""
        self._silent, self._silences, self._expired = False, 0, set()

    def go_silent(self):
        """Connections that are open now never carry another byte."""
        self._silent, self._silences = True, self._silences + 1

    def recover(self):
        """After a silence, the server has also forgotten the changes that the watches missed."""
        self._expired = {"pods", "trainingjobs"} if self._silent else set()
        self._silent, self.error = False, None

    def writes(self):
        return [call for call in self.calls if call[0] != "GET"]

    async def _forward(self, request):
        self.calls.append((request.method, request.path))
        silences = self._silences
        if self._silent:
            await asyncio.Future()
        if self.error:
            return web.json_response({"kind": "Status", "code": self.error}, status=self.error)
        if "watch" in request.query and request.url.name in self._expired:
            self._expired.remove(request.url.name)
            return web.Response(text='{"type": "ERROR", "object": {"code": 410}}\n')
        headers = {name: request.headers[name] for name in ("Authorization", "Content-Type") if name in request.headers}
        url, body = self.plane.url + request.path_qs, await request.read() or None
        async with self._session.request(request.method, url, headers=headers, data=body) as upstream:
            response = web.StreamResponse(status=upstream.status, headers={"Content-Type": upstream.content_type})
            await response.prepare(request)
            while chunk := await upstream.content.readany():
                if silences != self._silences:
                    break
                await response.write(chunk)
        if silences != self._silences:
            await asyncio.Future()
        return response

    async def _serve(self, ready):
        tls = ssl.create_default_context(cafile=self.plane.certificate)
        self._loop, self._stop = asyncio.get_running_loop(), asyncio.Event()
        async with aiohttp.ClientSession(connector=aiohttp.TCPConnector(ssl=tls, limit=0)) as self._session:
            runner = web.ServerRunner(web.Server(self._forward, handler_cancellation=True), shutdown_timeout=0.01)
            await runner.setup()
            await web.TCPSite(runner, "127.0.0.1", self.port).start()
            ready.set()
            await self._stop.wait()
            await runner.cleanup()


@contextmanager
def proxy(plane, token):
    instance, ready = Proxy(plane, token), threading.Event()
    thread = threading.Thread(target=asyncio.run, args=(instance._serve(ready),))
    thread.start()
    ready.wait()
    try:
        yield instance
    finally:
        instance._loop.call_soon_threadsafe(instance._stop.set)
        thread.join()
