"""The peer of the serving benchmark: one ONNX Runtime process for one model, scheduled by the operating system.

It reads and writes the protocol with Duetto's own code, and checks no token. It prints its port when it is ready.
The name in a request's path chooses one of `SETTINGS`, so that they can take turns without loading the model again.

    python -m benchmarks.colocation_peer FILE.onnx
"""

import asyncio
import socket
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

from aiohttp import web

from duetto.actors.endpoint import protocol
from duetto.actors.stages.stage import keep_freed_memory
from duetto.policies.inference.backends import onnx_runtime
from duetto.policies.inference.onnx_graphs import OnnxGraph

# Each has the threads of one request, and the requests that run at once. On two cores, ONNX Runtime's default is two.
SETTINGS = {"defaults": (2, 1), "1-thread": (1, 1), "2-workers": (1, 2)}


def plain_session(path: Path, threads: int) -> Any:
    options = onnx_runtime().SessionOptions()
    options.intra_op_num_threads = threads
    return onnx_runtime().InferenceSession(str(path), options, ["CPUExecutionProvider"])


def main(path: Path) -> None:
    keep_freed_memory()
    signature, sessions = OnnxGraph(path).signature(), {threads: plain_session(path, threads) for threads in (1, 2)}
    servers = {name: (sessions[threads], ThreadPoolExecutor(workers)) for name, (threads, workers) in SETTINGS.items()}

    async def infer(request: web.Request) -> web.Response:
        body, (session, pool) = bytearray(), servers[request.match_info["setting"]]
        while chunk := await request.content.readany():
            body += chunk
        asked = protocol.read_request(body, int(request.headers[protocol.HEADER_LENGTH]), signature)
        outputs = await asyncio.wrap_future(pool.submit(session.run, list(asked.outputs), asked.arrays))
        message = protocol.write_response(path.stem, asked, dict(zip(asked.outputs, outputs, strict=True)))
        return web.Response(body=message.joined(), headers={protocol.HEADER_LENGTH: str(len(message.header))})

    app = web.Application()
    app.router.add_post("/v2/models/{setting}/infer", infer)
    listener = socket.create_server(("127.0.0.1", 0))
    print(listener.getsockname()[1], flush=True)
    web.run_app(app, sock=listener, print=None, access_log=None, read_bufsize=2**20)


if __name__ == "__main__":
    main(Path(sys.argv[1]))
