"""Experimental: products of two computed tensors as convolutions, on the U55 and U65.

Vela makes such a product of two operations for each column, at about one MAC a cycle. Here those
are replaced, in the finished command stream, by operations that write the second operand as a
weight stream and convolve the first with it. The IR, the TOSA and the memory plan stay as they
are. docs/performance.md has the method, and what no chip has confirmed.
"""

from ethosc.stream.runtime_weights.patch import Patcher

__all__ = ["Patcher"]
