"""What FSDP2 needs to run on the `strict` device: collectives, streams and storage.

As NCCL does, its collectives refuse tensors on the CPU. They pass the others on to gloo. Its
streams run everything at once, and only note who has waited. Importing it changes torch for the
whole process.
"""

from contextlib import contextmanager

import torch
import torch.distributed as dist
from torch._C._distributed_c10d import _create_work_from_future
from torch.distributed.fsdp._fully_shard import _fsdp_param

from tests.devices import strict

BACKEND = "strict_only"


def _hosted(tensor):
    if tensor.is_cpu:
        raise RuntimeError("No backend type associated with device type cpu")
    return strict._on_host(tensor)


def _done(work):
    work.wait()
    future = torch.futures.Future()
    future.set_result(None)
    return _create_work_from_future(future)


class Group(dist.ProcessGroup):
    def __init__(self, store, rank, size, timeout):
        super().__init__(rank, size)
        self._gloo, self._name = dist.ProcessGroupGloo(store, rank, size, timeout), None

    def getBackendName(self):
        return BACKEND

    def _set_group_name(self, name):
        self._name = name

    @property
    def group_name(self):
        return self._name

    def barrier(self, opts=None):
        return _done(self._gloo.barrier())

    def allreduce(self, tensors, opts):
        [tensor] = map(_hosted, tensors)
        averages = opts.reduceOp == dist.ReduceOp.AVG
        work = _done(self._gloo.allreduce(tensor, dist.ReduceOp.SUM if averages else opts.reduceOp))
        if averages:
            tensor /= self.size()
        return work

    def alltoall_base(self, output, given, output_sizes, sizes, opts=None):
        return _done(self._gloo.alltoall_base(_hosted(output), _hosted(given), output_sizes, sizes))

    def _allgather_base(self, output, given, opts=None):
        parts = _hosted(output).view(self.size(), given.numel()).unbind()
        return _done(self._gloo.allgather([list(parts)], [_hosted(given).flatten().clone()]))

    def allgather_into_tensor_coalesced(self, outputs, given, opts=None):
        return [self._allgather_base(*pair) for pair in zip(outputs, given)][-1]

    def scatter(self, outputs, given, opts):
        given = [[_hosted(part).contiguous() for part in parts] for parts in given]
        return _done(self._gloo.scatter([_hosted(output) for output in outputs], given, opts))

    def broadcast(self, tensors, opts):
        return _done(self._gloo.broadcast([_hosted(tensor) for tensor in tensors], opts))

    def _reduce_scatter_base(self, output, given, opts):
        total = given.clone()
        work = self.allreduce([total], opts)
        output.copy_(total.view(self.size(), -1)[self.rank()])
        return work

    # Their names in newer versions of torch.
    all_to_all_single, all_gather_single = alltoall_base, _allgather_base
    all_gather_single_coalesced = allgather_into_tensor_coalesced
    reduce_scatter_single = _reduce_scatter_base


class Event:
    def record(self, stream=None):
        pass

    def synchronize(self):
        pass


class Stream:
    #: Each time that the host has waited, the stream that it waited for.
    awaited = []  # noqa: RUF012

    def __init__(self, priority=0):
        pass

    def wait_stream(self, other):
        pass

    def wait_event(self, event):
        pass

    def record_event(self):
        return Event()

    def synchronize(self):
        self.awaited.append(self)


_streams = [Stream()]


@contextmanager
def _on_stream(stream):
    _streams.append(stream)
    try:
        yield
    finally:
        _streams.pop()


dist.Backend.register_backend(BACKEND, Group, devices=[strict.NAME])
vars(getattr(torch, strict.NAME)).update(
    Stream=Stream,
    Event=Event,
    stream=_on_stream,
    current_stream=lambda: _streams[-1],
    set_device=lambda device: None,
)
torch.Tensor.record_stream = lambda tensor, stream: None
# The device has no allocator, with which to resize a storage. So gathered weights keep theirs.
_fsdp_param.alloc_storage = _fsdp_param.free_storage = lambda tensor: None
