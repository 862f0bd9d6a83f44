"""Rewrites that change which channels a tensor has, or their order, and adjust the weights."""

from ethosc.transform.channels.order import order_channels, pick_by_weights
from ethosc.transform.channels.prune import prune_channels

__all__ = ["order_channels", "pick_by_weights", "prune_channels"]
