"""A rank: connects to the notebook, then runs the jobs that it is sent until the line goes dead.

One thread listens, so an idle rank sleeps on a queue and not in MPI, and a rank whose notebook has
gone exits at once, whatever it is computing.
"""

import faulthandler
import gc
import json
import os
import queue
import socket
import sys
import threading
import traceback
from multiprocessing.connection import Client, Connection
from typing import Any

from workbench.errors import InputError
from workbench.runner import process
from workbench.runner.messages import Message

PULSE_SECONDS = 0.5


class _Line:
    def __init__(self, connection: Connection) -> None:
        self.connection, self.lock = connection, threading.Lock()
        self.jobs = queue.SimpleQueue[Message]()
        self.stop = threading.Event()
        self.worker: Any = None  # while a job runs
        threading.Thread(target=self._listen, daemon=True).start()

    def send(self, message: Message) -> None:
        with self.lock:
            self.connection.send_bytes(message.encode())

    def _listen(self) -> None:
        try:
            while True:
                if self.connection.poll(PULSE_SECONDS):
                    message = Message.decode(self.connection.recv_bytes())
                    self.stop.set() if message.kind == "stop" else self.jobs.put(message)
                elif worker := self.worker:
                    self.send(Message("pulse", vars(worker.pulse) | {"memory": process.peak_memory()}))
        finally:
            os._exit(0)


def failure(error: BaseException) -> Message:
    """Logs the traceback, and gives the cause in a line. Paddle wraps an error raised in a PyLayer."""
    traceback.print_exc()
    lines = [line.strip() for line in str(error).splitlines() if line.strip()]
    cause = next((line for line in lines if "Error" in line), lines[0] if lines else "")
    if isinstance(error, MemoryError) or "ResourceExhausted" in str(error):
        return Message("error", {"cause": f"ran out of memory ({cause})"})
    told = isinstance(error, InputError)
    return Message("error", {"cause": f"failed: {error}" if told else f"raised {type(error).__name__}: {cause}"})


def main() -> None:
    start = json.loads(os.environ.pop("WORKBENCH_WORKER"))
    rank = int(os.environ.get(start["rank_variable"], 0))
    faulthandler.enable()
    connection = Client(tuple(start["address"]), authkey=bytes.fromhex(start["key"]))
    with socket.socket(fileno=os.dup(connection.fileno())) as raw:
        raw.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    line = _Line(connection)
    line.send(Message("hello", {"rank": rank, "pid": os.getpid(), "host": socket.gethostname()}))
    try:
        process.prepare(start["threads"])
        from workbench.training.tasks import Worker

        worker = Worker(start["backend"], start["device"], line.send, line.stop)
        gc.freeze()  # the collector need not walk Paddle's own objects in the middle of a step
        while job := line.jobs.get():
            line.worker = worker
            done = worker.run(job)
            line.worker = None
            line.stop.clear()
            sys.stdout.flush()
            line.send(done)
    except BaseException as error:
        line.send(failure(error))
        threading.Event().wait()  # exiting would make the other ranks fail too, and hide the cause


if __name__ == "__main__":
    main()
