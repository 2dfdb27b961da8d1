"""A state tree as JSON and a flat dict of tensors. Only the types listed here are ever built from a file."""

import base64
import math
from collections import Counter, OrderedDict, defaultdict, deque
from collections.abc import Callable, Mapping
from enum import Enum
from pathlib import Path, PurePath
from typing import Any

import numpy as np
import torch
from torch import Tensor

from canter.core.tensors import identity, is_sharded

_SEQUENCES: dict[str, Any] = {"tuple": tuple, "set": set, "frozenset": frozenset, "size": torch.Size}
_MAPPINGS: dict[str, Any] = {"counter": Counter, "ordered": OrderedDict, "dict": dict}
_COMPRESSED = {str(kind): kind for kind in (torch.sparse_csr, torch.sparse_csc, torch.sparse_bsr, torch.sparse_bsc)}
_FACTORIES: dict[str, Any] = {kind.__name__: kind for kind in (int, float, list, dict, set)}


class Encoder:
    def __init__(self) -> None:
        self.tensors: dict[str, Tensor] = {}
        self.shards: dict[str, Tensor] = {}
        self.names: dict[Any, str] = {}
        self.alive: list[Tensor] = []  # an address identifies a tensor only while it lives
        self.frozen: list[str] = []  # the names of those that are not expected to change

    def encode(self, value: Any, path: str) -> Any:
        """Anything but plain JSON becomes {"$": its kind, "value": ...}."""
        if value is None or type(value) in (bool, int, str) or (type(value) is float and math.isfinite(value)):
            return value
        if type(value) is dict and all(type(key) is str and key != "$" for key in value):
            # A history holds very many plain floats, which are not worth a call each.
            return {
                key: item if type(item) is float and math.isfinite(item) else self.encode(item, f"{path}/{key}")
                for key, item in value.items()
            }
        if isinstance(value, list):
            return [self.encode(item, f"{path}/{at}") for at, item in enumerate(value)]
        kind, content = self._tagged(value, path)
        return {"$": kind, "value": content}

    def _tagged(self, value: Any, path: str) -> tuple[str, Any]:
        if isinstance(value, Tensor):
            return self._tensor(value.detach(), path)
        if isinstance(value, (np.ndarray, np.generic)) and value.dtype.kind in "biufcSU":
            raw = torch.from_numpy(np.frombuffer(value.tobytes(), np.uint8).copy())
            content = [value.dtype.str, value.shape, self.encode(raw, path)]
            return "array" if isinstance(value, np.ndarray) else "scalar", content
        if isinstance(value, float):
            return "float", repr(float(value))
        if isinstance(value, bytes):
            return "bytes", base64.b64encode(value).decode()
        if isinstance(value, (PurePath, torch.dtype, torch.device)):
            return "path" if isinstance(value, PurePath) else type(value).__name__, str(value)
        if isinstance(value, deque):
            return "deque", [self.encode(list(value), path), value.maxlen]
        if isinstance(value, Mapping):
            pairs = [[self.encode(key, path), self.encode(item, f"{path}/{key}")] for key, item in value.items()]
            if isinstance(value, defaultdict) and value.default_factory in _FACTORIES.values():
                return "default", [getattr(value.default_factory, "__name__"), pairs]  # noqa: B009
            return next((name for name, kind in _MAPPINGS.items() if isinstance(value, kind)), "dict"), pairs
        for name, kind in reversed(_SEQUENCES.items()):
            if isinstance(value, kind):
                return name, self.encode(list(value), path)
        if isinstance(value, Enum) and isinstance(value, (str, int)):
            return "plain", value.value
        raise TypeError(
            f"{path} is a {type(value).__name__}, which cannot be saved: nothing in a save is pickled. "
            "Use tensors, NumPy arrays, numbers, strings, and lists or dicts of them."
        )

    def _tensor(self, tensor: Tensor, path: str) -> tuple[str, Any]:
        if tensor.is_sparse:
            return "sparse", self.encode([tensor.coalesce().indices(), tensor.coalesce().values(), tensor.shape], path)
        if tensor.layout in _COMPRESSED.values():
            blocks = tensor.values().shape[1:3] if tensor.layout in (torch.sparse_bsr, torch.sparse_bsc) else None
            return "compressed", self.encode([tensor.to_sparse_coo(), str(tensor.layout), blocks], path)
        if tensor.is_complex():
            return "complex", self.encode(torch.view_as_real(tensor.resolve_conj()), path)
        key = (id(tensor),) if is_sharded(tensor) else identity(tensor)
        if key not in self.names:  # tied weights are stored once
            taken = path in self.tensors or path in self.shards
            self.names[key] = f"{path}#{len(self.names)}" if taken else path
            (self.shards if is_sharded(tensor) else self.tensors)[self.names[key]] = tensor
            self.alive.append(tensor)
        return "tensor" if tensor.is_cpu or is_sharded(tensor) else "on device", self.names[key]


def storable(tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    """As safetensors takes them: dense, on the CPU, and with no memory in common. Only what must be is copied."""
    seen, result = set(), {}
    for name, tensor in tensors.items():
        tensor = tensor.cpu().contiguous()
        result[name] = tensor.clone() if tensor.untyped_storage().data_ptr() in seen else tensor
        seen.add(tensor.untyped_storage().data_ptr())
    return result


def dtype_named(name: str) -> torch.dtype:
    return {str(value): value for value in vars(torch).values() if isinstance(value, torch.dtype)}[name]


def decode(node: Any, tensors: Mapping[str, Tensor], place: Callable[[Tensor], Tensor] = Tensor.cpu) -> Any:
    """`place` gets each tensor that was on a GPU."""
    if isinstance(node, list):
        return [decode(item, tensors, place) for item in node]
    if not isinstance(node, dict):
        return node
    if "$" not in node:
        return {key: decode(item, tensors, place) for key, item in node.items()}
    kind, value = node["$"], decode(node["value"], tensors, place)
    if kind in _SEQUENCES:
        return _SEQUENCES[kind](value)
    if kind in _MAPPINGS:
        return _MAPPINGS[kind](dict(value))
    if kind in ("array", "scalar"):
        array = np.frombuffer(value[2].numpy().tobytes(), np.dtype(value[0])).reshape(value[1]).copy()
        return array if kind == "array" else array[()]
    builders: dict[str, Any] = {
        "tensor": tensors.__getitem__,
        "on device": lambda name: place(tensors[name]),
        "float": float,
        "plain": lambda plain: plain,
        "bytes": base64.b64decode,
        "path": Path,
        "dtype": dtype_named,
        "device": torch.device,
        "complex": torch.view_as_complex,
        "deque": lambda parts: deque(*parts),
        "default": lambda parts: defaultdict(_FACTORIES[parts[0]], parts[1]),
        "sparse": lambda parts: torch.sparse_coo_tensor(*parts, check_invariants=True).coalesce(),
        "compressed": lambda parts: parts[0].to_sparse(layout=_COMPRESSED[parts[1]], blocksize=parts[2]),
    }
    return builders[kind](value)
