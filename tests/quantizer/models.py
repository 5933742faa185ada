"""Small networks with the faults of trained ones: channels whose ranges differ a hundredfold."""

import torch
from torch import nn

from nxp_backend.fx.runner import Runner
from testkit.harness import Function, float_results
from testkit.zoo import samples

IMAGE = [(1, 3, 10, 10)]


def skew(before, *after, decades=2):
    """Multiplies the channels between the layers by very different factors, and divides them out again."""
    with torch.no_grad():
        axis = int(isinstance(before, nn.ConvTranspose2d))
        factors = torch.logspace(-decades, 0, before.weight.shape[axis])[torch.randperm(before.weight.shape[axis])]
        before.weight.transpose(0, axis).transpose(0, -1).mul_(factors)
        before.bias.mul_(factors)
        for layer in after:
            is_first = getattr(layer, "groups", 1) > 1 or isinstance(layer, nn.ConvTranspose2d)
            layer.weight.transpose(0 if is_first else 1, -1).div_(factors)
    return factors


def separable(activation, decades=2):
    torch.manual_seed(0)
    expand, depthwise = nn.Conv2d(3, 16, 1), nn.Conv2d(16, 16, 3, groups=16)
    skew(expand, depthwise, decades=decades)
    return nn.Sequential(expand, activation, depthwise, nn.ReLU(), nn.Conv2d(16, 4, 1, bias=False)).eval()


def excited():
    """A squeeze-and-excite gate that all but shuts some channels, which the next layer then amplifies."""
    torch.manual_seed(0)
    first, gate, last = nn.Conv2d(3, 8, 3), nn.Conv2d(8, 8, 1), nn.Conv2d(8, 4, 1, bias=False)
    with torch.no_grad():
        gate.weight.zero_(), gate.bias.copy_(torch.tensor([12 / 256, 255 / 256]).repeat(4).logit())
        last.weight[:, ::2] *= 21

    def body(first, gate, last, x):
        x = first(x).relu()
        return last(x * gate(x.mean((2, 3), keepdim=True)).sigmoid())

    return Function(body, first, gate, last)


def without_rounding(module):
    """Runs a quantized graph with its activations clipped, but left in float."""
    pairs = [node for node in module.graph.nodes if ".quantize_per_tensor" in str(node.target)]
    overrides = {node: lambda x, scale, zero, low, high, _: (x / scale + zero).clamp(low, high) for node in pairs}
    overrides |= {user: lambda x, scale, zero, *_: (x - zero) * scale for node in pairs for user in node.users}
    return Runner(module, overrides)


def decibels(model, compiled, shapes=IMAGE, count=16):
    """On samples that it was not calibrated on, through the simulator."""
    data = samples(shapes, count, seed=7)
    want = torch.cat([y.flatten() for results in float_results(model, data) for y in results])
    compiled.reset()
    got = torch.cat([y.flatten() for sample in data for y in compiled.run(*sample)])
    return float(20 * torch.log10(want.norm() / (want - got).norm()))
