"""Real ranks over gloo. They stay up from test to test, since starting them takes seconds."""

import multiprocessing
import os
import tempfile
import traceback
from datetime import timedelta
from multiprocessing.connection import wait

TIMEOUT = timedelta(seconds=200)


class Ranks:
    def __init__(self, count):
        self.count, self._pipes, self._processes = count, [], []

    def run(self, function, *args, **kwargs):
        """Call a module-level function on every rank, and return their results."""
        if not self._processes:
            self._start()
        results = {}
        try:
            for pipe in self._pipes:
                pipe.send((function, args, kwargs))
            while waiting := [pipe for pipe in self._pipes if pipe not in results]:
                ready = wait(waiting, timeout=300)
                assert ready, "the ranks hang"
                for pipe in ready:
                    failure, results[pipe] = pipe.recv()
                    assert not failure, failure
        except BaseException:
            self.stop()
            raise
        return [results[pipe] for pipe in self._pipes]

    def stop(self):
        for process in self._processes:
            process.kill()
            process.join()
        self._pipes, self._processes = [], []

    def _start(self):
        context = multiprocessing.get_context("spawn")
        self._meeting = tempfile.TemporaryDirectory()
        for rank in range(self.count):
            mine, theirs = context.Pipe()
            arguments = (rank, self.count, self._meeting.name, theirs)
            self._processes.append(context.Process(target=_serve, args=arguments))
            self._processes[-1].start()
            self._pipes.append(mine)
            theirs.close()


def _serve(rank, count, meeting, pipe):
    os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE=str(count))
    os.environ.update(GLOO_SOCKET_IFNAME="lo", CUDA_VISIBLE_DEVICES="", DS_ACCELERATOR="cpu")
    import torch

    from vlmcore.train.ranks import join

    torch.set_num_threads(1)
    where = {"init_method": f"file://{meeting}/store", "world_size": count, "rank": rank}
    join(torch.device("cpu"), TIMEOUT, **where)
    while True:
        function, args, kwargs = pipe.recv()
        try:
            pipe.send((None, function(*args, **kwargs)))
        except Exception:
            pipe.send((traceback.format_exc(), None))


def train(settings, *overrides, step="train", until=None):
    """Runs on each rank. Returns what shows that the strategy is really in force."""
    import torch.distributed as dist

    from tests.support.runs import prepared, trainer

    running = trainer(prepared(settings, *overrides), step, dist.get_world_size())
    running.train(until)
    dist.barrier()
    engine = running.engine
    if hasattr(engine.model, "reshard"):  # FSDP keeps the root's weights whole after evaluating
        engine.model.reshard()

    def held(tensor):
        local = tensor.to_local() if hasattr(tensor, "to_local") else tensor
        return getattr(tensor, "ds_tensor", local).numel()

    return {
        "ranks": engine.ranks,
        "weights_held": sum(map(held, engine.model.parameters())),
        "moments_held": sum(held(s["exp_avg_sq"]) for s in engine.optimizer.state.values()),
        "weights": sum(getattr(w, "ds_numel", w.numel()) for w in engine.model.parameters()),
    }
