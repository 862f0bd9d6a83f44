"""Reading a vela.ini: its text, its sections and their inheritance."""

import configparser
import importlib.util
import os
import re
from dataclasses import dataclass
from pathlib import Path

from ethosc.errors import InputError
from ethosc.text import decoded

BUNDLED = "Arm/vela.ini"
SYSTEM = "System_Config"
MEMORY = "Memory_Mode"
MAX_FILE_BYTES = 1 << 20

_COMMENT = re.compile(r"[;#].*")


@dataclass(frozen=True)
class IniFile:
    """The sections of a vela.ini, with keys in lower case."""

    name: str
    sections: dict[str, dict[str, str]]

    def names(self, kind: str) -> list[str]:
        """The names of the sections of one kind, SYSTEM or MEMORY."""
        prefix = f"{kind}."
        return [name.removeprefix(prefix) for name in self.sections if name.startswith(prefix)]

    def settings(self, section: str) -> dict[str, str]:
        """A section's own settings, laid over those that it inherits."""
        chain = [section]
        while parent := self.sections[chain[-1]].get("inherit"):
            if parent not in self.sections:
                raise InputError(
                    f"{self.name}: [{chain[-1]}] inherits from [{parent}], which is not in the file"
                )
            if parent in chain:
                loop = " -> ".join([*chain, parent])
                raise InputError(f"{self.name}: sections inherit in a loop: {loop}")
            chain.append(parent)
        settings: dict[str, str] = {}
        for name in reversed(chain):
            settings |= self.sections[name]
        settings.pop("inherit", None)
        return settings


def bundled_path() -> Path:
    """Where Vela keeps its own vela.ini. Finding it imports nothing."""
    spec = importlib.util.find_spec("ethosu")
    folders = spec.submodule_search_locations if spec else None
    for folder in folders or ():
        if (path := Path(folder, "config_files", BUNDLED)).is_file():
            return path
    raise InputError(f"cannot find Vela's {BUNDLED}: install the ethos-u-vela package")


def locate(config: str | os.PathLike[str] | None) -> Path:
    """The file that `config` names. As in Vela, "Arm/vela.ini" always means the bundled one."""
    if config is None or os.fspath(config).replace("\\", "/") == BUNDLED:
        return bundled_path()
    return Path(config).expanduser()


def read(path: Path) -> IniFile:
    name = BUNDLED if path == bundled_path() else str(path)
    # Without its indentation, a line cannot be taken for the rest of the value above it.
    lines = [_COMMENT.sub("", line).strip() for line in re.split(r"\r\n?|\n", _text(path))]
    parser = configparser.ConfigParser(interpolation=None)
    try:
        parser.read_file(lines, name)
    except configparser.MissingSectionHeaderError as error:
        raise InputError(
            f"{name} is not a vela.ini: line {error.lineno}, {error.line[:60]!r}, comes before "
            "any [section]. A comment starts with ';'."
        ) from None
    except configparser.ParsingError as error:
        number = error.errors[0][0]
        raise InputError(
            f"{name}, line {number}: expected [section] or key=value, "
            f"not {lines[number - 1][:60]!r}"
        ) from None
    except configparser.Error as error:
        raise InputError(error.message) from None
    sections = {
        section.strip(): {key: value.strip("\"'") for key, value in parser[section].items()}
        for section in parser.sections()
    }
    return IniFile(name, sections)


def _text(path: Path) -> str:
    try:
        with path.open("rb") as file:
            data = file.read(MAX_FILE_BYTES + 1)
    except OSError as error:
        raise InputError(f"cannot read the Vela configuration {path}: {error.strerror}") from None
    if len(data) > MAX_FILE_BYTES:
        raise InputError(f"{path} is not a vela.ini: it is larger than {MAX_FILE_BYTES >> 20} MiB")
    if (text := decoded(data)) is None:
        raise InputError(f"{path} is not a vela.ini: it is not text")
    return text
