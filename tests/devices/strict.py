"""A kind of device, `strict:0` and `strict:1`, whose tensors hold real values in host memory.

It keeps a GPU's rules: it refuses tensors of two devices in one call, and logs each call that would
make the host wait. With `has_float64` off it refuses float64, as MPS does. Importing it changes
torch for the whole process, so only `pytest --device strict` does.
"""

import ctypes
import sys
from contextlib import contextmanager

import optree
import torch
from torch.utils import backend_registration
from torch.utils._python_dispatch import _disable_current_modes

NAME = "strict"
has_float64 = True
_logs, _graphs = [], []

aten, CPU = torch.ops.aten, torch.device("cpu")
_AS_ON_CPU = torch._C.DispatchKeySet(torch._C.DispatchKey.CPU)
_unwrap = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)
#: They touch no element, so the CPU's code serves as it is.
_BOOKKEEPING = {
    *("_reshape_alias", "as_strided", "is_set_to", "set_", "unfold", "view"),
    *("view_as_complex", "view_as_real"),
}
#: On CUDA the host waits for these: for a value, a size or an error code.
_WAITING = {
    *("_linalg_eigh", "_linalg_svd", "_local_scalar_dense", "_unique2", "equal", "masked_select"),
    "nonzero",
}


@contextmanager
def waits():
    """Yields a list that gets `(call, file in gradtx)` for each wait."""
    _logs.append([])
    try:
        yield _logs[-1]
    finally:
        _logs.pop()


class Graph:
    """As a CUDA graph: the calls inside `with` have no effect until they are replayed."""

    def __init__(self):
        self.calls, self.overwritten = [], []

    def __enter__(self):
        _graphs.append(self)
        return self

    def __exit__(self, *error):
        _graphs.pop()
        for tensor, before in reversed(self.overwritten):
            _on_host(tensor).copy_(before)

    def record(self, op, args, kwargs, run):
        copies = op is aten._copy_from.default
        pairs = zip(args, op._schema.arguments)
        written = [a for a, kind in pairs if kind.alias_info and kind.alias_info.is_write]
        written = optree.tree_leaves([args[1]] if copies else [written, kwargs.get("out")])
        self.overwritten += [
            (tensor, _on_host(tensor).clone()) for tensor in written if tensor.numel()
        ]
        result = run()
        if "empty" not in op.__name__:  # A replay allocates nothing.
            self.calls.append((run, [] if written else optree.tree_leaves(result)))
        return result

    @torch.no_grad()
    def replay(self):
        for run, results in self.calls:
            for old, new in zip(results, optree.tree_leaves(run())):
                _on_host(old).copy_(_on_host(new))


def launch(kernel, device, tensors):
    """Run a function of host memory as a kernel on a device. A graph only records it."""
    if any(tensor.device != device for tensor in tensors):
        raise RuntimeError(f"a kernel on {device} got {[tensor.device for tensor in tensors]}")

    def run():
        kernel(*map(_on_host, tensors))

    _graphs[-1].calls.append((run, [])) if _graphs else run()


def _log(call):
    if _graphs:
        raise RuntimeError(f"{call} is not permitted while a graph is captured")
    frame, place = sys._getframe(), None
    while frame and not place:
        place, frame = frame.f_code.co_filename.partition("/gradtx/")[2], frame.f_back
        place = "" if place == "core/device.py" else place
    for log in _logs:
        log.append((call, place))


def _on_device(tensor, device):
    """The same memory as a tensor of the device. DLPack lets its label be changed."""
    if not has_float64 and tensor.dtype in (torch.float64, torch.complex128):
        raise TypeError(f"the {NAME} device doesn't support float64")
    storage = tensor.untyped_storage() if tensor.numel() else torch.UntypedStorage(16)
    count = storage.nbytes() // tensor.itemsize
    capsule = torch.utils.dlpack.to_dlpack(
        torch.empty(0, dtype=tensor.dtype, device=CPU).set_(storage, 0, (count,), (1,))
    )
    header = _unwrap(capsule, b"dltensor")
    # After the data's pointer come the kind of device, where 12 is an extension's, and its index.
    (ctypes.c_int32 * 2).from_address(header + 8)[:] = 12, device.index or 0
    result, offset = torch._C._from_dlpack(capsule), tensor.storage_offset() * bool(tensor.numel())
    return aten.set_.source_Storage_storage_offset.redispatch(
        _AS_ON_CPU, result, result.untyped_storage(), offset, tensor.shape, tensor.stride()
    )


def _on_host(tensor):
    if tensor.is_cpu:
        return tensor
    if not tensor.numel():
        return torch.empty(tensor.shape, dtype=tensor.dtype, device=CPU)
    own = tensor.untyped_storage()
    storage = torch._C._construct_storage_from_data_pointer(own.data_ptr(), CPU, own.nbytes())
    result = torch.empty(0, dtype=tensor.dtype, device=CPU)
    result.set_(storage, tensor.storage_offset(), tensor.shape, tensor.stride())
    result = result.conj() if tensor.is_conj() else result
    return torch._neg_view(result) if tensor.is_neg() else result


def _become(tensor, values):
    new = _on_device(values, tensor.device)
    return tensor.set_(new.untyped_storage(), new.storage_offset(), new.shape, new.stride())


def _copy(source, target, non_blocking=False):
    if target.is_cpu or (source.is_cpu and not non_blocking):
        _log("copy to the host" if target.is_cpu else "blocking copy from the host")
    _on_host(target).copy_(_on_host(source))
    return target


def _resize(tensor, size, **options):
    fresh = torch.empty(size, dtype=tensor.dtype, device=CPU)
    fits = fresh.numel() <= tensor.numel()
    return tensor.as_strided_(size, fresh.stride()) if fits else _become(tensor, fresh)


def _check_devices(op, name, tensors):
    takes_numbers = torch.Tag.pointwise in op.tags or name in ("fill_", "where")
    if name in ("index", "_index_put_impl_"):  # CUDA copies indices from the host, and waits.
        if any(t.is_cpu for t in tensors[1:]):
            _log("blocking copy from the host")
        return
    devices = {str(t.device) for t in tensors if not (takes_numbers and t.is_cpu and not t.ndim)}
    if len(devices) > 1:
        raise RuntimeError(f"{op}: expected all tensors on one device; got {sorted(devices)}")


def _compute(op, name, args, kwargs):
    items, shape = optree.tree_flatten((args, kwargs), none_is_leaf=True)
    tensors = [item for item in items if isinstance(item, torch.Tensor)]
    _check_devices(op, name, tensors)
    if name in _WAITING or (name == "repeat_interleave" and kwargs.get("output_size") is None):
        _log(name)
    device = kwargs.get("device") or next(t.device for t in tensors if not t.is_cpu)
    twins = {id(t): _on_host(t) for t in tensors}
    originals = {id(twins[id(t)]): t for t in tensors}
    items = [CPU if isinstance(item, torch.device) else twins.get(id(item), item) for item in items]
    args, kwargs = shape.unflatten(items)
    if name.startswith(("bitwise_", "__", "remainder", "fmod")):  # These take no bare numbers.
        kinds = [str(argument.type) for argument in op._schema.arguments]
        args = [torch.as_tensor(a, device=CPU) if k == "Tensor" else a for a, k in zip(args, kinds)]

    def returned(result):
        if not isinstance(result, torch.Tensor):
            return result
        if id(result) not in originals:
            # Forward-mode autograd makes zeros that have no memory.
            return _on_device(result.clone() if result._is_zerotensor() else result, device)
        out = originals[id(result)]
        return out if out.shape == result.shape else _become(out, result)

    return optree.tree_map(returned, op(*args, **kwargs))


def _call(op, *args, **kwargs):
    name = op.overloadpacket.__name__
    with _disable_current_modes(), torch._C.DisableTorchFunction():
        if name in _BOOKKEEPING:
            return op.redispatch(_AS_ON_CPU, *args, **kwargs)
        if name == "resize_":
            return _resize(*args, **kwargs)

        def run():
            return _copy(*args) if name == "_copy_from" else _compute(op, name, args, kwargs)

        return _graphs[-1].record(op, args, kwargs, run) if _graphs else run()


class _Module(backend_registration._DummyBackendModule):
    def device_count(self):
        return 2

    def is_current_stream_capturing(self):
        return bool(_graphs)

    def get_rng_state(self, device):
        return torch.get_rng_state()  # It draws from the CPU's generator.

    def set_rng_state(self, state, device):
        torch.set_rng_state(state)

    def get_amp_supported_dtype(self):
        return [torch.float16, torch.bfloat16]

    @contextmanager
    def device(self, *args):
        yield


backend_registration._setup_privateuseone_for_python_backend(NAME, _Module())
torch.autograd.set_multithreading_enabled(False)  # Autograd has no thread for a second device.
_everything, _factories = torch.library.Library("_", "IMPL"), torch.library.Library("aten", "IMPL")
_everything.fallback(_call, "PrivateUse1")
# Inside a dispatch mode, `torch.tensor` does not reach a fallback.
for _op in (aten.empty.memory_format, aten.empty_strided.default, aten._copy_from.default):
    _factories.impl(_op, lambda *args, op=_op, **kwargs: _call(op, *args, **kwargs), "PrivateUse1")
# A copy resolves a lazy view; torch would first resolve it by a copy, without end.
for _key in ("Conjugate", "Negative"):
    _factories.impl(aten._copy_from.default, torch.library.fallthrough_kernel, _key)

# It has no allocator, with which torch would copy or load a storage.
_deep_copy = torch.Tensor.__deepcopy__
torch.Tensor.__deepcopy__ = lambda tensor, memo: (
    tensor.detach().clone() if tensor.device.type == NAME else _deep_copy(tensor, memo)
)


def _restore(storage, location):
    if location.startswith(NAME):
        values = torch.empty(0, dtype=torch.uint8, device=CPU).set_(storage)
        return values.to(location).untyped_storage()


torch.serialization.register_package(1, lambda storage: None, _restore)

# Printing works in float64, except on the devices that torch knows to lack it.
_for_printing = torch._tensor_str.tensor_totype
torch._tensor_str.tensor_totype = lambda t: _for_printing(t.cpu() if t.device.type == NAME else t)
