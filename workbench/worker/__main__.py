"""A rank: connects to the notebook, then runs the jobs that it is sent until the line goes dead.

One thread listens, so an idle rank sleeps on a queue and not in MPI, and a rank whose notebook has
gone exits at once, whatever it is computing.
"""

import dataclasses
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

from workbench import protocol, wire
from workbench.errors import InputError
from workbench.worker import process

PULSE_SECONDS = 0.5


class _Line:
    """The connection to the notebook."""

    def __init__(self, connection: Connection) -> None:
        self.jobs = queue.SimpleQueue[protocol.Job]()
        self.stop = threading.Event()
        self.pulse: protocol.Pulse | None = None  # while a job runs
        self._connection = connection
        self._sending = threading.Lock()
        threading.Thread(target=self._listen, daemon=True).start()

    def send(self, message: protocol.Message) -> None:
        with self._sending:
            self._connection.send_bytes(wire.encode(message))

    def _listen(self) -> None:
        try:
            while True:
                if self._connection.poll(PULSE_SECONDS):
                    self._take(wire.decode(self._connection.recv_bytes()))
                elif pulse := self.pulse:
                    self.send(dataclasses.replace(pulse, memory=process.peak_memory()))
        except (EOFError, OSError):
            os._exit(0)
        except Exception:
            traceback.print_exc()
            os._exit(1)

    def _take(self, message: protocol.Message) -> None:
        if isinstance(message, protocol.Stop):
            self.stop.set()
        elif isinstance(message, protocol.Job):
            self.stop.clear()  # a Stop may have come just as the last job ended
            self.jobs.put(message)
        else:
            raise TypeError(f"a rank cannot take {type(message).__name__}")


def _failure(error: BaseException) -> protocol.Failed:
    """The cause in one line. Paddle wraps an error raised in a PyLayer, and has no class for running out of memory."""
    lines = [line.strip() for line in str(error).splitlines() if line.strip()]
    cause = next((line for line in lines if "Error" in line), lines[0] if lines else "")
    if isinstance(error, MemoryError) or "ResourceExhausted" in str(error):
        return protocol.Failed(f"ran out of memory ({cause})", out_of_memory=True)
    if isinstance(error, InputError):
        return protocol.Failed(f"failed: {error}")
    return protocol.Failed(f"raised {type(error).__name__}: {cause}")


def main() -> None:
    start = protocol.Start(**json.loads(os.environ.pop(protocol.START_VARIABLE)))
    faulthandler.enable()
    connection = Client((start.host, start.port), authkey=bytes.fromhex(start.key))
    with socket.socket(fileno=os.dup(connection.fileno())) as raw:
        raw.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    line = _Line(connection)
    line.send(protocol.Hello(int(os.environ.get(start.rank_variable, 0)), os.getpid(), socket.gethostname()))
    try:
        is_on_one_host = start.host == protocol.LOOPBACK and start.backend is not None
        if is_on_one_host:
            process.keep_ports_to_loopback()
        process.prepare(start.threads)
        from workbench.worker.rank import Rank  # which loads Paddle, and so must come after the settings

        rank = Rank(start.backend, start.device, line.send, line.stop, is_on_one_host=is_on_one_host)
        gc.freeze()  # the collector need not walk Paddle's own objects in the middle of a step
        while job := line.jobs.get():
            line.pulse = rank.pulse
            done = rank.run(job)
            line.pulse = None
            sys.stdout.flush()
            line.send(done)
    except BaseException as error:
        traceback.print_exc()
        line.send(_failure(error))
        threading.Event().wait()  # exiting would make the other ranks fail too, and hide the cause


if __name__ == "__main__":
    main()
