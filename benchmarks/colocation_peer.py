"""The peer of the serving benchmark: one ONNX Runtime process for one model, scheduled by the operating system.

It reads and writes the protocol with Duetto's own code, and checks no token. It prints its port when it is ready.

    python -m benchmarks.colocation_peer FILE.onnx THREADS WORKERS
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


def plain_session(path: Path, threads: int) -> Any:
    """Idle threads do not spin, which would take the cores from the other models."""
    options = onnx_runtime().SessionOptions()
    options.intra_op_num_threads = threads
    options.add_session_config_entry("session.intra_op.allow_spinning", "0")
    return onnx_runtime().InferenceSession(str(path), options, ["CPUExecutionProvider"])


def main(path: Path, threads: int, workers: int) -> None:
    keep_freed_memory()
    signature, session, pool = OnnxGraph(path).signature(), plain_session(path, threads), ThreadPoolExecutor(workers)

    async def infer(request: web.Request) -> web.Response:
        body = bytearray()
        while chunk := await request.content.readany():
            body += chunk
        asked = protocol.read_request(body, int(request.headers[protocol.HEADER_LENGTH]), signature)
        outputs = await asyncio.wrap_future(pool.submit(session.run, list(asked.outputs), asked.arrays))
        message = protocol.write_response(path.stem, asked, dict(zip(asked.outputs, outputs, strict=True)))
        return web.Response(body=message.joined(), headers={protocol.HEADER_LENGTH: str(len(message.header))})

    app = web.Application()
    app.router.add_post("/v2/models/{model}/infer", infer)
    listener = socket.create_server(("127.0.0.1", 0))
    print(listener.getsockname()[1], flush=True)
    web.run_app(app, sock=listener, print=None, access_log=None, read_bufsize=2**20)


if __name__ == "__main__":
    main(Path(sys.argv[1]), int(sys.argv[2]), int(sys.argv[3]))
