"""What a model is compiled for: a chip in a memory system."""

import os
from collections.abc import Sequence
from dataclasses import dataclass, field, replace

from ethosc.errors import InputError
from ethosc.target import ini
from ethosc.target.boards import BOARDS, SYSTEMS_FILE
from ethosc.target.chips import CHIPS, DEFAULT_CHIP, Family
from ethosc.target.firmware import Firmware
from ethosc.target.limits import LIMITS, Limits
from ethosc.target.names import match
from ethosc.target.system import configure


@dataclass(frozen=True)
class Target:
    """A chip and its memory system. Make one with `resolve`."""

    name: str
    family: Family
    macs: int  # per core
    cores: int
    system_config: str
    memory_mode: str
    ini: str = field(repr=False)  # the two sections named above, with nothing left to inherit
    clock_hz: float
    arena_cache_size: int  # the whole address space, unless the memory mode sets it
    dedicated_sram: bool  # the arena is outside SRAM, and SRAM is only a cache
    board: str | None
    sram_size: int | None  # the board's, in bytes
    generic_timing: bool  # the memory timing is one of Arm's examples, not a vendor's
    runtime_weights: bool = False  # the NPU is trusted to read weights that it has just written

    @property
    def firmware(self) -> Firmware | None:
        return BOARDS[self.board].firmware if self.board else None

    @property
    def regor_config(self) -> str:
        """The whole system, for Vela's core.

        That gives a system the U55's 8-byte bus only if its name starts with Ethos_U55, and
        otherwise one twice as wide. Vendors name their sections as they like.
        """
        name = self.system_config
        if self.family == "u55" and not name.startswith("Ethos_U55"):
            name = f"Ethos_U55_{name}"
        sections = self.ini.replace(f"{ini.SYSTEM}.{self.system_config}]", f"{ini.SYSTEM}.{name}]")
        return (
            f"[architecture]\nmacs={self.macs}\ncores={self.cores}\n"
            f"[vela]\nsystem_config_name={name}\nmemory_mode_name={self.memory_mode}\n{sections}"
        )

    @property
    def limits(self) -> Limits:
        return replace(
            LIMITS[self.family], table_memory=self.macs > 64, reloads_tables=self.runtime_weights
        )


def resolve(
    target: str | None = None,
    system_config: str | None = None,
    memory_mode: str | None = None,
    config: str | os.PathLike[str] | None = None,
    board: str | None = None,
    more_configs: Sequence[str] = (),
) -> Target:
    """Look up and check a target. What is None comes from the board, or else is the usual.

    The sections of `more_configs` are added to those of `config`."""
    preset = None if board is None else BOARDS[match(board, BOARDS, "board")]
    if target is None:
        target = preset.target if preset else DEFAULT_CHIP
    chip = CHIPS[match(target, CHIPS, "target")]

    file = ini.read(ini.locate(config))
    generic_systems = file.names(ini.SYSTEM) if file.name == ini.BUNDLED else []
    if preset and file.name == ini.BUNDLED:
        file = replace(file, sections=file.sections | ini.read(SYSTEMS_FILE).sections)
    for other in map(ini.read, map(ini.locate, more_configs)):
        if other.name != file.name:
            generic_systems = [x for x in generic_systems if x not in other.names(ini.SYSTEM)]
            file = ini.IniFile(f"{file.name} or {other.name}", file.sections | other.sections)
    systems, modes = [chip.system_config], [chip.memory_mode]
    # A board's memory system says nothing about an NPU of another family.
    if preset and CHIPS[preset.target].family == chip.family:
        systems.insert(0, preset.system_config)
        modes.insert(0, preset.memory_mode)
    system_config = _choose(file, ini.SYSTEM, "system configuration", system_config, systems)
    memory_mode = _choose(file, ini.MEMORY, "memory mode", memory_mode, modes)
    system = configure(file, chip, system_config, memory_mode)

    return Target(
        name=chip.name,
        family=chip.family,
        macs=chip.macs,
        cores=chip.cores,
        system_config=system_config,
        memory_mode=memory_mode,
        ini=system.ini,
        clock_hz=system.clock_hz,
        arena_cache_size=system.arena_cache_size,
        dedicated_sram=system.dedicated_sram,
        board=preset.name if preset else None,
        sram_size=preset.sram_size if preset else None,
        generic_timing=system_config in generic_systems,
    )


def _choose(file: ini.IniFile, kind: str, what: str, given: str | None, usual: list[str]) -> str:
    choices = file.names(kind)
    if not choices:
        raise InputError(f"{file.name} has no [{kind}.NAME] section")
    if given is not None:
        return match(given, choices, what, file.name)
    for name in usual:
        if name in choices:
            return name
    if len(choices) > 1:
        raise InputError(
            f"choose a {what} from {file.name} with --{kind.lower().replace('_', '-')} "
            f"({kind.lower()}= in Python): {', '.join(choices)}"
        )
    return choices[0]
