"""Finds the repeated blocks of a diffusers model, and calls them once they are compiled."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from fa_fused.common.torch_private import compiling_up_to, version_of
from fa_fused.optimizing.linears import is_linear

# Past Dynamo's own limit of 8, a block runs uncompiled. Each set of settings takes its own graphs.
_MOST_GRAPHS = 64


def repeated_blocks(model: nn.Module) -> list[nn.Module]:
    """Equal blocks share a graph, so a diffusion model compiles in the time of one or two."""
    names = getattr(model, "_repeated_blocks", None)
    if names is None:  # every diffusers model has this list, though many leave it empty
        return []
    return [x for x in model.modules() if type(x).__name__ in names] or _stacked_blocks(model)


def _stacked_blocks(model: nn.Module) -> list[nn.Module]:
    """The members of the model's own stacks, if those hold most of its weights."""
    stacks = filter(_is_stack, model.children())
    blocks = nn.ModuleList(block for stack in stacks for block in stack.children())
    inside, total = (sum(x.numel() for x in each.parameters()) for each in (blocks, model))
    return [*blocks] if 2 * inside > total else []


def _is_stack(module: nn.Module) -> bool:
    """A list of blocks of one class and one width, unlike the levels of a UNet.

    Some may have parts that the others lack, as the first and the last of SD3.5 do.
    """
    if not isinstance(module, nn.ModuleList) or len({*map(type, module)}) != 1:
        return False
    if not is_callable(module[0]) or sum(map(is_linear, module[0].modules())) < 2:
        return False
    shapes = [*map(weight_shapes, module)]
    return 2 * len(frozenset.intersection(*shapes)) > min(map(len, shapes))


def is_callable(module: nn.Module) -> bool:
    """A container such as ``ModuleDict`` is never called, but its parts are."""
    return type(module).forward is not nn.Module.forward or "forward" in vars(module)


def weight_shapes(module: nn.Module) -> frozenset[Any]:
    return frozenset((name, x.shape) for name, x in module.named_parameters() if not is_lazy(x))


@compiling_up_to(_MOST_GRAPHS, keeps_higher=True)
def call_block(call: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Gives the block its hidden states in rows.

    A patch embedding often leaves them transposed, and each residual add hands that layout on. No
    norm of any block could then join its quant.
    """
    given: Any = args[0] if args else kwargs.get("hidden_states")
    if not _is_transposed(given):
        return call(*args, **kwargs)
    rows = given.contiguous()
    if args:
        args = rows, *args[1:]
    else:
        kwargs["hidden_states"] = rows
    version = version_of(rows)
    result = call(*args, **kwargs)
    if rows.is_inference() or version_of(rows) != version:  # the block may have written to them
        given.copy_(rows)
    return result


def _is_transposed(x: Any) -> bool:
    return type(x) is Tensor and x.dim() == 3 and x.stride(2) != 1 and x.mT.is_contiguous()
