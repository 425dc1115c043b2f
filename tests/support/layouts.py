"""Tensors of the same shape that lie in memory as kernels do not expect."""

import torch


def expanded(x):
    return x[:1].expand_as(x)


def by_column(x):
    return x.mT.contiguous().mT


def odd_offset(x):
    return torch.cat([x.new_zeros(1), x.flatten()])[1:].view(x.shape)
