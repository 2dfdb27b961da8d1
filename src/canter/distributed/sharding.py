"""`shard=True`: FSDP2 splits the parameters, and torch's distributed checkpoint library stores the pieces."""

import atexit
import time
import warnings
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import FSDPModule, fully_shard
from torch.distributed.tensor import Shard, empty
from torch.optim import Optimizer

from canter.distributed.world import World

_BLOCK = 1 << 16  # parameters from which a member of a layer stack is gathered and freed by itself

# A mesh keeps gloo's threads alive to the end. One that frees its last tensors as Python shuts down aborts the process.
atexit.register(time.sleep, 0.1)


def _mesh(world: World) -> DeviceMesh:
    assert dist.group.WORLD is not None
    return DeviceMesh.from_group(dist.group.WORLD, world.device.type)


def shard(model: nn.Module, optimizers: list[Optimizer], world: World) -> None:
    """Split the model in place, and point the optimizers at the pieces."""
    if isinstance(model, FSDPModule):
        return
    if any(optimizer.state for optimizer in optimizers):
        raise ValueError("shard=True needs an optimizer that has no state yet. Resume through run_dir instead.")
    names = {id(p): name for name, p in model.named_parameters()}
    tied = len(names) < len(list(model.named_parameters(remove_duplicate=False)))
    mesh = _mesh(world)
    for block in _blocks(model, model if tied else None):
        fully_shard(block, mesh=mesh)
    fully_shard(model, mesh=mesh)
    pieces = dict(model.named_parameters())
    for optimizer in optimizers:
        for group in optimizer.param_groups:
            group["params"] = [pieces[names[id(p)]] if id(p) in names else p for p in group["params"]]


def _blocks(module: nn.Module, root: nn.Module | None) -> list[nn.Module]:
    """The large members of each layer stack, leaving out any that shares a parameter with the rest of `root`."""
    found = []
    for child in module.children():
        stacked = isinstance(module, (nn.Sequential, nn.ModuleList)) and not isinstance(
            child, (nn.ModuleList, nn.ModuleDict)
        )
        if stacked and sum(p.numel() for p in child.parameters()) >= _BLOCK and not _shares(child, root):
            found.append(child)
        else:
            found += _blocks(child, root)
    return found


def _shares(child: nn.Module, root: nn.Module | None) -> bool:
    if root is None:
        return False
    own = [id(p) for _, p in child.named_parameters(remove_duplicate=False)]
    return sum(id(p) in own for _, p in root.named_parameters(remove_duplicate=False)) > len(own)


def release(model: nn.Module) -> None:
    """A forward with no backward leaves the outermost parameters whole."""
    for module in model.modules():
        if isinstance(module, FSDPModule):
            module.reshard()


def write(folder: Path, tensors: dict[str, Tensor]) -> None:
    """Each process writes its own pieces. This writer keeps its metadata as JSON inside safetensors files."""
    dcp.save(tensors, storage_writer=dcp.HuggingFaceStorageWriter(str(folder), save_distributed=True))


def read(folder: Path, specs: dict[str, Any], world: World | None) -> dict[str, Tensor]:
    """The tensors, split for `world`, or whole if it is None."""
    tensors: dict[str, Any] = {
        key: torch.empty(shape, dtype=dtype)
        if world is None
        else empty(shape, dtype=dtype, device_mesh=_mesh(world), placements=[Shard(0)])
        for key, (shape, dtype) in specs.items()
    }
    with warnings.catch_warnings(action="ignore"):  # it remarks on reading in one process
        dcp.load(tensors, storage_reader=dcp.HuggingFaceStorageReader(str(folder)), no_dist=world is None)
    return tensors
