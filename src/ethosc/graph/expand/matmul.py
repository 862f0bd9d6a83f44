"""Matrix products and attention."""

from __future__ import annotations

import functools
import math
from typing import Any

import torch

from ethosc.graph.expand.registry import expands
from ethosc.graph.model import Call, apply, aten, is_dynamic


@expands(aten.matmul.default, aten.mm.default, aten.bmm.default, aten.mv.default, aten.dot.default)
def matmul(op: Any, a: Any, b: Any) -> Any:
    """A product with one constant matrix becomes a linear layer."""
    if b.ndim == 1:
        return matmul(op, a, b.reshape(-1, 1)).reshape(*a.shape[:-1])
    if a.ndim == 1:
        return matmul(op, a.reshape(1, -1), b).reshape(*b.shape[:-2], b.shape[-1])
    shape = (*torch.broadcast_shapes(a.shape[:-2], b.shape[:-2]), a.shape[-2], b.shape[-1])
    if not is_dynamic(b) and (matrix := _one_matrix(b)) is not None:
        return apply(aten.linear.default, a, matrix.transpose(0, 1)).reshape(*shape)
    if not is_dynamic(a) and (matrix := _one_matrix(a)) is not None:
        product = apply(aten.linear.default, b.transpose(-1, -2), matrix)
        return product.transpose(-1, -2).reshape(*shape)
    if a.ndim == b.ndim and a.shape[-3:-2] == b.shape[-3:-2] and (heads := _unrepeated(b)):
        return _by_groups(a, heads).reshape(*shape)
    return apply(aten.matmul.default, a, b)


def _unrepeated(x: Any) -> Call | None:
    """What x repeats each head of, as grouped-query attention does with its keys and values."""
    if not isinstance(x, Call) or x.ndim < 3 or x.quant:
        return None
    if x.op is aten.permute.default and x.args[1] == [*range(x.ndim - 2), x.ndim - 1, x.ndim - 2]:
        heads = _unrepeated(x.args[0])
        return heads and heads.transpose(-1, -2)
    grown = x.args[0] if x.op is aten.reshape.default else None
    if grown is None or grown.op is not aten.expand.default or grown.quant:
        return None
    heads = grown.args[0]
    wanted = (*x.shape[:-3], *heads.shape[-4:-3], 1, *x.shape[-2:])
    same = heads.shape == wanted and heads.numel() * grown.shape[-3] == x.numel()
    if not same or heads.ndim != x.ndim + 1:
        return None
    return heads.reshape(*heads.shape[:-3], *x.shape[-2:])


def _by_groups(a: Any, heads: Any) -> Any:
    """The heads of `a` that share one of `heads` are more rows of one product."""
    rows = a.reshape(*a.shape[:-3], heads.shape[-3], -1, a.shape[-1])
    product = matmul(aten.matmul.default, rows, heads)
    return product.reshape(*product.shape[:-3], *a.shape[-3:-1], heads.shape[-1])


def _one_matrix(x: Any) -> Any:
    """The matrix that every batch of a constant holds, if they are all the same."""
    if isinstance(x, Call):
        return x.reshape(*x.shape[-2:]) if math.prod(x.shape[:-2]) == 1 else None
    batches = x.reshape(-1, *x.shape[-2:])
    return batches[0] if bool((batches == batches[0]).all()) else None


@expands(aten.addmm.default, aten.baddbmm.default, aten.addmv.default)
def _add_product(op: Any, base: Any, a: Any, b: Any, *, beta: float = 1, alpha: float = 1) -> Any:
    if (alpha, beta, base.shape) == (1, 1, b.shape[1:]) and not is_dynamic(b) and b.ndim == 2:
        return _linear(op, a, b.transpose(0, 1), base)
    product = matmul(op, a, b)
    product = product if alpha == 1 else product * alpha
    return product + (base if beta == 1 else base * beta) if beta else product


@expands(aten.linear.default)
def _linear(op: Any, x: Any, weight: Any, bias: Any) -> Any:
    if is_dynamic(weight) or weight.ndim == 1:
        product = matmul(op, x, weight.transpose(0, -1))
    elif is_dynamic(bias) or (bias is not None and bias.shape != weight.shape[:1]):
        product = apply(aten.linear.default, x, weight)
    else:
        return apply(aten.linear.default, x, weight, bias)
    return product if bias is None else product + bias


@expands(aten.scaled_dot_product_attention.default)
def _attention(
    op: Any, query: Any, key: Any, value: Any, mask: Any, dropout_p: float, is_causal: bool,
    *, scale: float | None = None, enable_gqa: bool = False,
) -> Any:  # fmt: skip
    """With constant, causal or computed masks. Every row must leave a position unmasked."""
    product = _by_groups if enable_gqa else functools.partial(matmul, op)
    scores = product(query, key.transpose(-1, -2))
    scores = scores * (query.shape[-1] ** -0.5 if scale is None else scale)
    if is_causal:
        mask = torch.ones(scores.shape[-2:], dtype=torch.bool).tril()
    if mask is not None and mask.dtype == torch.bool:
        if isinstance(mask, Call):
            scores = apply(aten.where.self, mask, scores, torch.tensor(-math.inf))
        elif not mask.all():
            scores = scores + torch.where(mask, 0.0, -math.inf).to(scores.dtype)
    elif mask is not None:
        scores = scores + mask
    weights = apply(aten.softmax.int, scores, -1)
    if dropout_p:
        weights = apply(aten.dropout.default, weights, dropout_p, True)
    return product(weights, value)
