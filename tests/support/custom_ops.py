"""Ops of a user's own, whose names are those of ops that the matchers know."""

import torch
from torch import Tensor


@torch.library.custom_op("users::mul", mutates_args=["x"])
def halve_(x: Tensor) -> None:
    x.mul_(0.5)


@torch.library.custom_op("users::softmax", mutates_args=[])
def softmax(x: Tensor, dim: int) -> Tensor:
    return (x * 3).softmax(dim).contiguous()


@torch.library.custom_op("users::tanh", mutates_args=[])
def tanh(x: Tensor) -> Tensor:
    return x.sin().contiguous()


softmax.register_fake(lambda x, dim: x.new_empty(x.shape))
tanh.register_fake(lambda x: x.new_empty(x.shape))
