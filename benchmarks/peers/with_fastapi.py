import asyncio
import os
import socket
from concurrent.futures import ThreadPoolExecutor

import uvicorn
from fastapi import FastAPI, Request, Response
from handler import PORT, SETTINGS, WORKERS, Handler

# Each process has its own session, so this precedes the handler.
for _ in range(SETTINGS.get("process_count", 1) - 1):
    if os.fork() == 0:
        break

app, handler, pool = FastAPI(), Handler(), ThreadPoolExecutor(WORKERS)


@app.post("/detect")
async def detect(request: Request):
    body = await asyncio.wrap_future(pool.submit(handler, await request.body()))
    return Response(body, media_type="application/json")


if __name__ == "__main__":
    # SO_REUSEPORT spreads connections over the processes more evenly than a shared socket does.
    listener = socket.create_server(("127.0.0.1", PORT), backlog=2048, reuse_port=True)
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    uvicorn.Server(uvicorn.Config(app, log_level="warning", access_log=False)).run([listener])
