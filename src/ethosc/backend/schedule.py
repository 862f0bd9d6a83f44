"""Vela's options, as its command line spells them and as its compiler reads them."""

from __future__ import annotations

import argparse
import shlex
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NoReturn

from ethosc import ir
from ethosc.errors import InputError

FEATURES = {
    "chaining": "Grouping",
    "fwd": "FWD",
    "cascading": "Cascading",
    "buffering": "WeightBuffering",
    "ifm-reuse": "ReuseIFM",
}
# These change what Vela prints, or ask for what ethosc always does.
IGNORED = ("--verbose-", "--show-", "--timing", "--enable-debug-db", "--debug-force-regor")


@dataclass(frozen=True)
class Schedule:
    optimise: str | None = None
    arena: int | None = None
    disabled: tuple[str, ...] = ()
    allocator: str = "HillClimb"
    alignment: int = 16
    cop_format: str = "COP1"
    separate_io: bool = False
    """Inputs and outputs get regions of their own, as Arm's Linux driver needs."""
    reschedule: bool = True
    """If not, Vela's own stream ships, apart from mended hazards. This is no option of Vela's."""

    @classmethod
    def parse(cls, flags: Sequence[str]) -> Schedule:
        parser = _Parser(allow_abbrev=False, add_help=False)
        parser.add_argument("--optimise", choices=["Performance", "Size"])
        parser.add_argument("--arena-cache-size", type=int)
        parser.add_argument("--tensor-allocator", choices=["HillClimb", "Greedy", "LinearAlloc"])
        parser.add_argument("--cpu-tensor-alignment", type=int, choices=[16 << n for n in range(9)])
        parser.add_argument("--cop-format", choices=["COP1", "COP2"])
        parser.add_argument("--separate-io-regions", action="store_true")
        parser.add_argument("--no-reschedule", action="store_true")
        # The file describes the target, so it is read where that is resolved.
        parser.add_argument("--config")
        parser.add_argument("--output-format", choices=["raw"])
        for feature in FEATURES:
            parser.add_argument(f"--disable-{feature}", dest=feature, action="store_true")
        words = [word for flag in flags for word in shlex.split(flag)]
        given = parser.parse_args([word for word in words if not word.startswith(IGNORED)])
        if given.separate_io_regions and given.cop_format != "COP2":
            parser.error("--separate-io-regions needs --cop-format=COP2")
        return cls(
            given.optimise,
            given.arena_cache_size,
            tuple(feature for feature in FEATURES if getattr(given, feature)),
            given.tensor_allocator or cls.allocator,
            given.cpu_tensor_alignment or cls.alignment,
            given.cop_format or cls.cop_format,
            given.separate_io_regions,
            not given.no_reschedule,
        )

    def for_graph(self, graph: ir.Graph) -> Schedule:
        """Vela can be told to keep one tensor whole only by telling it to keep them all."""
        if "cascading" in self.disabled or not any(x.match(ir.Materialize) for x in graph.nodes):
            return self
        return replace(self, disabled=(*self.disabled, "cascading"))

    @property
    def flags(self) -> tuple[str, ...]:
        settings = {
            "optimise": (self.optimise, None),
            "arena-cache-size": (self.arena, None),
            "tensor-allocator": (self.allocator, Schedule.allocator),
            "cpu-tensor-alignment": (self.alignment, Schedule.alignment),
            "cop-format": (self.cop_format, Schedule.cop_format),
        }
        changed = (
            f"--{name}={value}" for name, (value, usual) in settings.items() if value != usual
        )
        separate = ["--separate-io-regions"] if self.separate_io else []
        return *changed, *separate, *(f"--disable-{feature}" for feature in self.disabled)

    def options(self, default_arena: int, output_format: str = "Raw") -> str:
        return "\n".join(
            [
                "[compiler]",
                "enable_db=true",
                f"output_format={output_format}",
                f"cop_format={self.cop_format}",
                "[scheduler]",
                f"optimize={self.optimise or 'Performance'}",
                f"arena_size_limit={default_arena if self.arena is None else self.arena}",
                f"disable_feature={'|'.join(FEATURES[feature] for feature in self.disabled)}",
                f"cpu_tensor_alignment={self.alignment}",
                f"tensor_allocator={self.allocator}",
                f"separate_io_regions={str(self.separate_io).lower()}",
                "",
            ]
        )


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise InputError(f"ethosc cannot pass these flags to Vela: {message}")
