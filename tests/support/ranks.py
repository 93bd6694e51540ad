"""Real ranks, over gloo or NCCL. They stay up from test to test, since a start takes seconds.

After each call, all must have made the same collectives. NCCL hangs on what gloo may forgive.
"""

import gc
import multiprocessing
import os
import pickle
import tempfile
import traceback
from datetime import timedelta
from itertools import zip_longest
from multiprocessing.connection import wait

TIMEOUT = timedelta(seconds=200)
_RECORDED = 4000  # of a call's last collectives. The others are only counted.


class Ranks:
    def __init__(self, count, devices="cpu"):
        """`devices` may also be `real` or `pretend` GPUs."""
        self._devices = devices
        self.count, self._pipes, self._processes = count, [], []

    def run(self, function, *args, **kwargs):
        """Call a module-level function on every rank, and return their results."""
        if not self._processes:
            self._start()
        results, made, faults = {}, [], []
        try:
            for pipe in self._pipes:
                pipe.send((function, args, kwargs))
            while waiting := [pipe for pipe in self._pipes if pipe not in results]:
                ready = wait(waiting, timeout=300)
                assert ready, "the ranks hang"
                for pipe in ready:
                    failure, results[pipe], collectives, own = pipe.recv()
                    assert not failure, failure
                    made.append(collectives)
                    faults += own
        except BaseException:
            self.stop()
            raise
        assert not faults, faults
        for own in zip_longest(*made):
            assert own.count(own[0]) == len(own), f"the ranks' collectives differ: {own}"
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
            arguments = (rank, self.count, self._meeting.name, theirs, self._devices)
            self._processes.append(context.Process(target=_serve, args=arguments))
            self._processes[-1].start()
            self._pipes.append(mine)
            theirs.close()


def _serve(rank, count, meeting, pipe, devices):
    os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE=str(count))
    os.environ.update(GLOO_SOCKET_IFNAME="lo", TORCH_FR_BUFFER_SIZE=str(_RECORDED))
    if devices != "real":
        os.environ.update(CUDA_VISIBLE_DEVICES="", DS_ACCELERATOR="cpu")
    import torch

    from tests.support import pretend_gpu
    from vlmcore.hardware import local_device
    from vlmcore.train.ranks import join

    torch.set_num_threads(1)
    if devices == "pretend":
        pretend_gpu.install(count)
    where = {"init_method": f"file://{meeting}/store", "world_size": count, "rank": rank}
    join(local_device(rank), TIMEOUT, **where)
    last = -1
    while True:
        function, args, kwargs = pipe.recv()
        gc.collect()
        gc.freeze()  # DeepSpeed collects often, and would visit every imported object each time
        try:
            with pretend_gpu.log.counting() as counts:
                found = function(*args, **kwargs)
            made, faults = [own for own in _collectives() if own[0] > last], pretend_gpu.log.faults
            sent = sum("barrier" not in own[2] for own in made)
            if devices == "pretend" and counts.collectives < sent:
                faults.append("NCCL takes no tensor that is on the host")
            last = made[-1][0] if made else last
            pipe.send((None, found, made, faults))
            faults.clear()
        except Exception:
            pipe.send((traceback.format_exc(), None, None, None))


def _collectives():
    """From torch's flight recorder."""
    import torch.distributed as dist
    from torch._C import _distributed_c10d as c10d

    dump = c10d._dump_nccl_trace if dist.get_backend() == "nccl" else c10d._dump_fr_trace
    facts = "record_id", "pg_id", "profiling_name", "input_sizes", "input_dtypes"
    entries = pickle.loads(dump(True, False, False)).get("entries", ())
    return [[entry[name] for name in facts] for entry in entries]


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
