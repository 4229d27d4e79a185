"""Real gloo ranks on loopback, which run functions for the tests."""

import multiprocessing
import os
import tempfile
import time
import traceback
from datetime import timedelta
from multiprocessing.connection import wait

import torch
import torch.distributed as dist

PATIENCE = 300  # Seconds. Only a fault takes that long, however loaded the machine.

# Ranks fork from a server that has made the slow imports once.
_context = multiprocessing.get_context("forkserver")
_context.set_forkserver_preload(
    ["pytest", "torch._dynamo", "torch._inductor.compile_fx", "torch.distributed.tensor"]
)


def _serve(rank, size, folder, connection):
    os.environ["GLOO_SOCKET_IFNAME"] = "lo0" if os.uname().sysname == "Darwin" else "lo"
    # PyTorch keeps a record of its last 2,000 collectives, which would look like a leak.
    os.environ["TORCH_FR_BUFFER_SIZE"] = "0"
    torch.set_num_threads(1)
    torch._inductor.config.compile_threads = 1
    dist.init_process_group(
        "gloo", f"file://{folder}/store", timedelta(seconds=PATIENCE), world_size=size, rank=rank
    )
    while True:
        function, arguments = connection.recv()
        torch.manual_seed(0)
        try:
            connection.send((None, function(**arguments)))
        except BaseException:
            connection.send((traceback.format_exc(), None))


class Pool:
    def __init__(self, size):
        self.folder = tempfile.TemporaryDirectory()
        self.connections, self.processes = [], []
        for rank in range(size):
            ours, theirs = _context.Pipe()
            arguments = (rank, size, self.folder.name, theirs)
            self.processes.append(_context.Process(target=_serve, args=arguments, daemon=True))
            self.processes[-1].start()
            self.connections.append(ours)
            theirs.close()

    def run(self, function, arguments, absent=()):
        """Each rank's `function(**arguments)`, without waiting for the ranks in `absent`."""
        for connection in self.connections:
            connection.send((function, arguments))
        waiting = {each: rank for rank, each in enumerate(self.connections) if rank not in absent}
        results, deadline = {}, time.monotonic() + PATIENCE
        while waiting:
            ready = wait(list(waiting), deadline - time.monotonic())
            assert ready, f"ranks {sorted(waiting.values())} hang"
            for connection in ready:
                rank = waiting.pop(connection)
                try:
                    failure, results[rank] = connection.recv()
                except EOFError:
                    failure = "The process died."
                assert failure is None, f"rank {rank} failed:\n{failure}"
        return results

    def close(self):
        for process in self.processes:
            process.kill()
            process.join()
        self.folder.cleanup()
