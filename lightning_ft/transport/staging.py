"""Between the caller's tensors, of any device and layout, and the flat ones that operations work on."""

from collections.abc import Sequence

import torch
from torch import Tensor

HOST = torch.device("cpu")


def flat_on_host(tensor: Tensor) -> Tensor:
    return flat_on(HOST, tensor)


def flat_on(device: torch.device, tensor: Tensor) -> Tensor:
    """The tensor's own memory wherever that will do."""
    if tensor.is_meta or tensor.layout != torch.strided:
        raise ValueError(f"Expected a dense tensor with values, got a {tensor.layout} one on {tensor.device}.")
    tensor = tensor.detach()
    is_plain = type(tensor) is Tensor and not tensor.is_conj() and not tensor.is_neg()
    if not (is_plain and tensor.device == device and tensor.is_contiguous()):
        staged = torch.empty(tensor.shape, dtype=tensor.dtype, device=device)
        staged.copy_(tensor)
        tensor = staged
    return tensor.as_strided((tensor.numel(),), (1,))


def copy_results(outputs: Sequence[Tensor], results: Sequence[Tensor]) -> None:
    """Unseen by autograd, as the writes of torch's own backends are: `data` has a version counter of its own."""
    for output, result in zip(outputs, results, strict=True):
        if output.is_inference():
            with torch.inference_mode():
                output.copy_(result.view(output.shape))
        else:
            output.data.copy_(result.view(output.shape))
