"""Counts a module's ops from shapes alone, which is many times quicker than exporting it."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from ethosc import torch_private
from ethosc.errors import InputError
from ethosc.graph.model import leaves, map_leaves
from ethosc.importers import builder
from ethosc.torch_private import Arguments

# The fewest ops that one time step of each recurrent layer expands into.
_OPS_PER_STEP = {torch.lstm: 12, torch.gru: 12, torch.rnn_tanh: 3, torch.rnn_relu: 3}


class _TooMany(BaseException):
    """Derives from BaseException, so that an `except Exception` in the model cannot catch it."""


def refuse_too_many_ops(module: nn.Module, call: Arguments) -> None:
    """Raises if the module has too many ops. This runs the module, and so may change it.

    The check is skipped if the module needs the values of its inputs to run.
    """
    args, kwargs = torch_private.map_tensors(lambda x: x.detach().to("meta"), call)
    try:
        with torch.random.fork_rng(devices=[]), torch.no_grad(), _Counter():
            module(*args, **kwargs)
    except _TooMany:
        raise InputError(
            f"the model has more than {builder.MAX_NODES:,} ops, which is the limit. Loops and "
            "recurrent layers are unrolled: compile one step, and keep its state between calls."
        ) from None
    except Exception:
        return  # If this is a real fault, export will report it.


class _Counter(TorchFunctionMode):
    """Counts ops on meta tensors, which depend on the inputs. All other tensors are constant."""

    def __init__(self) -> None:
        super().__init__()
        self.count = 0
        self._results: dict[tuple[Any, str], Tensor] = {}

    def __torch_function__(self, function: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        given = args, kwargs or {}
        tensors = [x for x in leaves(given) if isinstance(x, Tensor)]
        if not any(x.is_meta for x in tensors):
            return function(*args, **given[1])
        if function in _OPS_PER_STEP:
            self._add(_OPS_PER_STEP[function] * _steps(*args))
        # Results are cached, because loops repeat their calls and shape inference is slow.
        key = function, repr(map_leaves(_described, given))
        if (result := self._results.get(key)) is None:
            args, kwargs = map_leaves(lambda x: x.to("meta") if isinstance(x, Tensor) else x, given)
            result = function(*args, **kwargs)
            if not isinstance(result, Tensor) or any(result is x for x in tensors):
                return result
            self._results[key] = result
        self._add(1)
        return result.detach()

    def _add(self, count: int) -> None:
        self.count += count
        if self.count > builder.MAX_NODES:
            raise _TooMany


def _described(leaf: Any) -> Any:
    return (leaf.shape, leaf.stride(), leaf.dtype) if isinstance(leaf, Tensor) else leaf


def _steps(x: Tensor, *rest: Any) -> int:
    *_, layers, _, _, bidirectional, batch_first = rest
    is_packed = x.ndim < 3
    return 0 if is_packed else x.shape[batch_first] * layers * (1 + bidirectional)
