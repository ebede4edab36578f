"""The kernels of `SyncBatchNorm`, which torch has for CUDA alone."""

import torch

_library = torch.library.Library("aten", "IMPL")


def _others(tensor):
    return [0, *range(2, tensor.dim())]


def _spread(channels, like):
    return channels.view(-1, *[1] * (like.dim() - 2))


def batch_norm_stats(inputs, eps):
    variance, mean = torch.var_mean(inputs.float(), _others(inputs), correction=0)
    return mean, (variance + eps).rsqrt()


def batch_norm_gather_stats_with_counts(inputs, means, invstds, running_mean, running_var, momentum, eps, counts):
    count = counts.sum()
    shares = (counts / count)[:, None]
    mean = (means * shares).sum(0)
    variance = ((invstds**-2 - eps + (means - mean) ** 2) * shares).sum(0)
    if running_mean is not None:
        running_mean.data.lerp_(mean, momentum)
        running_var.data.lerp_(variance * count / (count - 1), momentum)
    return mean, (variance + eps).rsqrt()


def batch_norm_elemt(inputs, weight, bias, mean, invstd, eps):
    outputs = (inputs - _spread(mean, inputs)) * _spread(invstd if weight is None else invstd * weight, inputs)
    return (outputs if bias is None else outputs + _spread(bias, inputs)).to(inputs.dtype)


def batch_norm_backward_reduce(gradient, inputs, mean, invstd, weight, *wanted):
    total = gradient.float().sum(_others(inputs))
    centred = (gradient * (inputs - _spread(mean, inputs))).sum(_others(inputs))
    return total, centred, centred * invstd, total.clone()


def batch_norm_backward_elemt(gradient, inputs, mean, invstd, weight, total, centred, counts):
    count = counts.sum()
    along = (inputs - _spread(mean, inputs)) * _spread(invstd**2 * centred / count, inputs)
    scale = invstd if weight is None else invstd * weight
    return ((gradient - _spread(total / count, inputs) - along) * _spread(scale, inputs)).to(inputs.dtype)


def install():
    for name, kernel in globals().items():
        if name.startswith("batch_norm_"):
            _library.impl(name, kernel, "CUDA")
