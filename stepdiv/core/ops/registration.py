"""
Registers ops with PyTorch, and decides which calls must go through them.

The dispatcher costs several times what a row of logits does, so it is used only when something is
there to see it.
"""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad

from stepdiv.core.ops.dispatch import WITH_MEMORY

_LIBRARY = torch.library.Library("stepdiv", "DEF")

_compiling, _modes = torch.compiler.is_compiling, torch._C._len_torch_dispatch_stack
_transforming = torch._C._are_functorch_transforms_active


def traced() -> bool:
    """Whether a compiler, a tracer or forward-mode autograd would miss a backend's direct call."""
    return _compiling() or _modes() > 0 or _transforming() or forward_ad._current_level >= 0


def watched(logits: Tensor) -> bool:
    """Whether one of those would, or autograd."""
    return traced() or (logits.requires_grad and torch.is_grad_enabled())


def _refuse_second_derivative(ctx: Any, *upstream: Any) -> None:
    raise RuntimeError(
        "stepdiv's ops have first derivatives only, and a gradient of theirs was differentiated; "
        "write that term with torch.log_softmax"
    )


class _FirstOrder(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, gradient: Tensor, *sources: Tensor | None) -> Tensor:
        return gradient.detach()

    backward = staticmethod(_refuse_second_derivative)


def first_order(backward: Callable[..., Any]) -> Callable[..., Any]:
    """
    For a backward pass that autograd cannot follow: differentiating its results raises.
    `once_differentiable` would take them for constants unless the upstream gradient had a graph.
    """

    @functools.wraps(backward)
    def run(ctx: Any, *upstream: Tensor | None) -> Any:
        if not torch.is_grad_enabled():
            return backward(ctx, *upstream)
        with torch.no_grad():
            gradients = backward(ctx, *upstream)
        sources = (*ctx.saved_tensors, *upstream)
        return tuple(None if x is None else _FirstOrder.apply(x, *sources) for x in gradients)

    return run


def _refuse_tangents(arguments: tuple[Any, ...]) -> None:
    """PyTorch would drop them without a word."""
    if forward_ad._current_level >= 0 and any(
        isinstance(x, Tensor) and forward_ad.unpack_dual(x).tangent is not None for x in arguments
    ):
        raise RuntimeError("stepdiv's ops have no forward-mode derivatives; use backward()")


def _function(
    name: str, real: Callable[..., Any], backward: Callable[..., Any], keep: Callable[..., None]
) -> Callable[..., Any]:
    def forward(ctx: Any, *inputs: Any) -> Any:
        output = real(*inputs)
        keep(ctx, inputs, output)
        return output

    methods = {"forward": staticmethod(forward), "backward": staticmethod(backward)}
    function: Any = type(name.title().replace("_", ""), (torch.autograd.Function,), methods)
    return function.apply


def define(
    schema: str,
    real: Callable[..., Any],
    fake: Callable[..., Any],
    backward: Callable[..., Any] = _refuse_second_derivative,
    keep: Callable[..., None] | None = None,
) -> Callable[..., Any]:
    """
    Register an op, and return the quickest right way to call it with all its arguments.

    `keep` is autograd's `setup_context`. A backward op has neither that nor `backward`.
    """

    def kernel(*arguments: Any) -> Any:
        _refuse_tangents(arguments)
        return real(*arguments)

    name = _LIBRARY.define(schema, tags=[torch.Tag.pt2_compliant_tag])
    _LIBRARY.impl(name, kernel, "CompositeExplicitAutograd")
    torch.library.register_fake(f"stepdiv::{name}", fake, lib=_LIBRARY)
    torch.library.register_autograd(f"stepdiv::{name}", backward, setup_context=keep, lib=_LIBRARY)
    op = getattr(torch.ops.stepdiv, name).default
    recorded = op if keep is None else _function(name, real, backward, keep)

    def call(*arguments: Any) -> Any:
        _refuse_tangents(arguments)
        if traced() or any(isinstance(x, Tensor) and type(x) not in WITH_MEMORY for x in arguments):
            return op(*arguments)
        return recorded(*arguments) if torch.is_grad_enabled() else real(*arguments)

    return call


def define_composite(schema: str, formula: Callable[..., Any]) -> None:
    """Register an op that is made of others, from which it has its fake and its gradient."""
    _LIBRARY.impl(_LIBRARY.define(schema), formula, "CompositeImplicitAutograd")
