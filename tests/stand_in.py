"""A stand-in for a GPU, on a machine that has none. Once installed, it is this process's accelerator.

Its tensors are plain ones on torch's spare kind of device. They hold real numbers, in memory that the CPU's kernels
work on. As on CUDA, it has a random stream of its own, refuses to mix with tensors on the CPU, and has an operation
with no deterministic kernel. It counts each kernel, each copy, and each time that the host would have waited. It has
no sparse or complex tensors, and its work is never really ahead of the host.

Only code that canter runs is refused a mix, so a test can feed a trained model its own tensors.
"""

import collections
import contextlib
import functools
import sys
import types
import warnings

import torch
from torch.utils.backend_registration import _setup_privateuseone_for_python_backend

NAME, CPU, aten = "standin", torch.device("cpu"), torch.ops.aten
counts = collections.Counter()  # "waits", "copies in", "copies out", "seeds", and each kernel by its name
options = types.SimpleNamespace(has_float64=True, memory=2**36)

_generator, _libraries = torch.Generator(), []
_ON_CPU = torch._C.DispatchKeySet(torch._C.DispatchKey.CPU)
_WHOLE = ("CPU", "CompositeExplicitAutogradNonFunctional")
_NARROWED = (
    "linear",
    "conv2d",
    "matmul",
    "scaled_dot_product_attention",
    "_transformer_encoder_layer_fwd",
)  # by autocast
_TAKE_CPU_INDICES = ("index", "index_put_", "_index_put_impl_")
_WAIT_FOR_A_SIZE = ("nonzero", "masked_select", "_unique2", "unique_dim", "bincount", "equal", "_local_scalar_dense")
_ONLY_CHANGE_THE_VIEW = ("as_strided", "view", "_reshape_alias", "unfold", "view_as_real", "view_as_complex")


def _storage(owner, device):
    """The same memory, as if on that device. It lives as long as this does."""
    storage = torch._C._construct_storage_from_data_pointer(owner.data_ptr(), device, owner.nbytes())
    storage.owner = owner
    return storage


def _point(tensor, storage, like):
    aten.set_.source_Storage_storage_offset.redispatch(
        _ON_CPU, tensor, storage, like.storage_offset(), like.shape, like.stride()
    )
    return tensor


def _on_host(tensor):
    if tensor.is_cpu:
        return tensor
    if not tensor.numel():
        return torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device=CPU)
    return _point(torch.empty(0, dtype=tensor.dtype, device=CPU), tensor.untyped_storage().owner, tensor)


def _on_device(tensor):
    if tensor.dtype == torch.float64 and not options.has_float64:
        raise TypeError("Cannot convert a tensor to float64, as this device does not support it.")
    made = torch._C._acc.create_empty_tensor((0,), tensor.dtype)
    return _point(made, _storage(tensor.untyped_storage(), made.device), tensor)


@contextlib.contextmanager
def _own_stream():
    before = torch.get_rng_state()
    torch.set_rng_state(_generator.get_state())
    yield
    _generator.set_state(torch.get_rng_state())
    torch.set_rng_state(before)


def _each(kind, change, value):
    if isinstance(value, (list, tuple)):
        return (tuple if isinstance(value, tuple) else list)([_each(kind, change, item) for item in value])
    if isinstance(value, dict):
        return {key: _each(kind, change, item) for key, item in value.items()}
    return change(value) if isinstance(value, kind) else value


def _tensors(value):
    found = []
    _each(torch.Tensor, found.append, value)
    return found


@functools.cache
def _about(operation):
    """Its name, the arguments that it writes to, and the places of those that are tensors."""
    arguments = list(enumerate(operation._schema.arguments))
    writes, tensors = (
        [(at, a.name) for at, a in arguments if a.is_write],
        [at for at, a in arguments if str(a.type) == "Tensor"],
    )
    return operation.overloadpacket.__name__, writes, tensors


def _is_under_canter():
    frame = sys._getframe()
    while frame is not None and not frame.f_globals.get("__name__", "").startswith("canter."):
        frame = frame.f_back
    return frame is not None


def _run(operation, *args, **kwargs):
    (name, writes, of_tensors), given = _about(operation), _tensors((args, kwargs))
    written = _tensors([args[at] if at < len(args) else kwargs.get(key) for at, key in writes])
    mixes = any(t.is_cpu and t.dim() for t in (given[:1] if name in _TAKE_CPU_INDICES else given))
    if (mixes or any(t.is_cpu for t in written)) and _is_under_canter():
        _refuse(f"Expected all tensors to be on the same device, but {name} found {NAME}:0 and cpu!")
    counts[name] += 1
    counts["waits"] += name in _WAIT_FOR_A_SIZE
    if name == "kthvalue" and torch.are_deterministic_algorithms_enabled():
        complain = warnings.warn if torch.is_deterministic_algorithms_warn_only_enabled() else _refuse
        complain("kthvalue does not have a deterministic implementation, but you asked for one.")

    twins = {id(tensor): _on_host(tensor) for tensor in given}
    args, kwargs = _each((torch.Tensor, torch.device), lambda value: twins.get(id(value), CPU), (args, kwargs))
    takes_a_number = any(not isinstance(args[at], torch.Tensor) for at in of_tensors if at < len(args))
    with _own_stream() if torch.Tag.nondeterministic_seeded in operation.tags else contextlib.nullcontext():
        result = (operation.overloadpacket if takes_a_number else operation)(*args, **kwargs)
    for tensor in written:
        if (twin := twins[id(tensor)]).shape != tensor.shape and not tensor.is_cpu:  # it has been resized
            _point(tensor, _storage(twin.untyped_storage(), tensor.device), twin)
    originals = {id(twins[id(tensor)]): tensor for tensor in written}
    return _each(torch.Tensor, lambda t: originals[id(t)] if id(t) in originals else _on_device(t), result)


def _refuse(message):
    raise RuntimeError(message)


def _copy(source, target, non_blocking=False):
    if source.is_cpu or target.is_cpu:
        counts["copies in" if source.is_cpu else "copies out"] += 1
        counts["waits"] += not (non_blocking and source.is_cpu and hasattr(source.untyped_storage(), "is_page_locked"))
    else:
        counts["copy"] += 1
    _on_host(target).copy_(_on_host(source))
    return target


def _pin(tensor):
    """As in ATen, so that it fails for an expanded tensor."""
    pinned = torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype).copy_(tensor)
    pinned.untyped_storage().is_page_locked = True
    return pinned


def _clone_storage(storage, on_cpu=torch.UntypedStorage.clone):
    return on_cpu(storage) if storage.device.type != NAME else _storage(on_cpu(storage.owner), storage.device)


def _factory(operation):
    def make(*args, device=None, pin_memory=None, **kwargs):
        return _on_device(operation(*args, device=CPU, **kwargs))

    return make


def _as_on_cpu(operation):
    return lambda *args, **kwargs: operation.redispatch(_ON_CPU, *args, **kwargs)


def _set_storage(tensor, storage, offset, shape, strides=()):
    return aten.set_.source_Storage_storage_offset.redispatch(_ON_CPU, tensor, storage, offset, shape, strides)


def _convolution_backward(grad, x, weight, *settings):
    return _run(aten.convolution_backward.default, grad, x, weight, [grad.shape[1]], *settings)


def _lstm_cell(from_input, from_state, cell, input_bias=None, state_bias=None):
    biases = 0 if input_bias is None else input_bias + state_bias
    entering, staying, new, leaving = (from_input + from_state + biases).chunk(4, 1)
    cell = staying.sigmoid() * cell + entering.sigmoid() * new.tanh()
    return leaving.sigmoid() * cell.tanh(), cell, cell


def _gru_cell(from_input, from_state, state, input_bias=None, state_bias=None):
    if input_bias is not None:
        from_input, from_state = from_input + input_bias, from_state + state_bias
    (reset, keep, new), (state_reset, state_keep, state_new) = from_input.chunk(3, 1), from_state.chunk(3, 1)
    new = (new + (reset + state_reset).sigmoid() * state_new).tanh()
    return (state - new) * (keep + state_keep).sigmoid() + new, state


def _autocast(operation, narrow):
    def run(*args, **kwargs):
        dtype = torch.get_autocast_dtype(NAME) if narrow else torch.float32
        with torch.autocast(NAME, enabled=False):
            return operation(
                *_each(torch.Tensor, lambda t: t.to(dtype) if t.is_floating_point() else t, args), **kwargs
            )

    return run


def _keeping_parameters(convert):
    """A module that moves to CUDA keeps its parameters. For another device, torch must be asked to."""

    def run(*args, **kwargs):
        before = torch.__future__.get_swap_module_params_on_conversion()
        torch.__future__.set_swap_module_params_on_conversion(True)
        try:
            return convert(*args, **kwargs)
        finally:
            torch.__future__.set_swap_module_params_on_conversion(before)

    return run


def _seed(seed):
    counts["seeds"] += 1
    _generator.manual_seed(seed)


def install():
    module = types.ModuleType(f"torch.{NAME}")
    vars(module).update(
        is_available=lambda: True, is_initialized=lambda: True, _is_in_bad_fork=lambda: False, device_count=lambda: 1,
        current_device=lambda: 0, manual_seed=_seed, manual_seed_all=_seed,
        synchronize=lambda *_: counts.update(["waits"]),
        get_rng_state=lambda *_: _generator.get_state(), set_rng_state=lambda state, *_: _generator.set_state(state),
        get_amp_supported_dtype=lambda: [torch.float16, torch.bfloat16],
    )  # fmt: skip
    _setup_privateuseone_for_python_backend(NAME, module)
    torch.autograd.set_multithreading_enabled(False)
    torch.nn.Module._apply = _keeping_parameters(torch.nn.Module._apply)
    torch.UntypedStorage.clone = _clone_storage
    torch._C._set_only_lift_cpu_tensors(True)
    torch.Tensor.pin_memory, torch.accelerator.get_memory_info = _pin, lambda *_: (options.memory, options.memory)

    kernels, fallback = torch.library.Library("aten", "IMPL"), torch.library.Library("_", "IMPL")
    _libraries.extend([kernels, fallback])
    fallback.fallback(_run, "PrivateUse1")
    special = {
        aten.empty.memory_format: _factory(aten.empty.memory_format),
        aten.empty_strided.default: _factory(aten.empty_strided.default),
        aten._copy_from.default: _copy,
        aten.set_.source_Storage_storage_offset: _set_storage,
        aten.convolution_overrideable.default: lambda *args: _run(aten.convolution.default, *args),
        aten.convolution_backward_overrideable.default: _convolution_backward,
    }
    special |= {getattr(aten, name).default: _as_on_cpu(getattr(aten, name).default) for name in _ONLY_CHANGE_THE_VIEW}
    for name in torch._C._dispatch_get_all_op_names():  # these would otherwise come apart into several
        if name.startswith("aten::_foreach") or all(
            torch._C._dispatch_has_kernel_for_dispatch_key(name, key) for key in _WHOLE
        ):
            packet, _, overload = name.removeprefix("aten::").partition(".")
            operation = getattr(getattr(aten, packet), overload or "default")
            special[operation] = functools.partial(_run, operation)
    fallback.fallback(torch.library.fallthrough_kernel, "AutocastPrivateUse1")
    for name in (*_NARROWED, "cross_entropy_loss", "layer_norm"):
        kernels.impl(name, _autocast(getattr(aten, name).default, name in _NARROWED), "AutocastPrivateUse1")
    for operation, kernel in special.items():
        kernels.impl(operation, kernel, "PrivateUse1")
    for name, cell in (("_thnn_fused_lstm_cell", _lstm_cell), ("_thnn_fused_gru_cell", _gru_cell)):
        kernels.impl(name, cell, "AutogradPrivateUse1")
    return torch.device(NAME, 0)
