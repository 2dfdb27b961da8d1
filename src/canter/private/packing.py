"""torch packs sequences only by lengths that are on the CPU, but a batch's tensors all go to the device."""

from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from canter.core.errors import call_user


class LengthsToHost(TorchFunctionMode):
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is torch._pack_padded_sequence:
            args = (args[0], args[1].cpu(), *args[2:])
        return call_user(func, *args, **kwargs or {})
