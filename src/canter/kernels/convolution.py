"""What the rewrites of a convolution share: its arguments by name, and one table for its forward and backward."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor


class Convolution(NamedTuple):
    """Of fp32 images of a fixed size on a CPU, neither dilated nor transposed. Pairs are for rows and columns."""

    x: Tensor
    weight: Tensor
    stride: tuple[int, int]
    padding: tuple[int, int]
    groups: int

    def padded(self) -> Tensor:
        above, left = self.padding
        return F.pad(self.x, (left, left, above, above))

    def windows(self, padded: Tensor) -> Tensor:
        """By image, channel, row and column; then by row and column of the window."""
        return padded.unfold(2, self.weight.shape[2], self.stride[0]).unfold(3, self.weight.shape[3], self.stride[1])


def as_table(
    suits: Callable[[Convolution], bool],
    forward: Callable[[Convolution, Any], Any],
    backward: Callable[[Convolution, Tensor, list[bool]], Any],
) -> dict[Any, Any]:
    """`forward(convolution, bias)` and `backward(convolution, grad, wanted)`, for the convolutions that suit."""

    def read(x: Tensor, weight: Tensor, *settings: Any) -> Convolution | None:
        stride, padding, dilation, transposed, _, groups = settings
        are_images = x.dim() == 4 and x.is_cpu and x.dtype == torch.float32
        if not are_images or transposed or max(dilation) != 1 or not all(isinstance(size, int) for size in x.shape):
            return None
        convolution = Convolution(x, weight, (stride[0], stride[-1]), (padding[0], padding[-1]), groups)
        return convolution if suits(convolution) else None

    def on_forward(x: Tensor, weight: Tensor, bias: Any, *settings: Any) -> Any:
        convolution = read(x, weight, *settings)
        return NotImplemented if convolution is None else forward(convolution, bias)

    def on_backward(grad: Tensor, x: Tensor, weight: Tensor, bias_size: Any, *rest: Any) -> Any:
        *settings, wanted = rest
        convolution = read(x, weight, *settings)
        return NotImplemented if convolution is None else backward(convolution, grad, wanted)

    return {torch.ops.aten.convolution.default: on_forward, torch.ops.aten.convolution_backward.default: on_backward}
