"""The file of tuned configs for one card and one version of Triton."""

import contextlib
import json
import re
from dataclasses import asdict, dataclass
from pathlib import Path

import torch
from filelock import FileLock

from pmpp import files
from pmpp.core.card import card_of
from pmpp.core.op import Op
from pmpp.core.triton import Config
from pmpp.native import build
from pmpp.tuning.space import space_of

FORMAT = 1
#: The fields of a config that the file stores under another name.
_STORED_AS = {"ctas_per_sm": "residents"}

#: One op's configs, by bucket. None means that nothing beat the default.
Entries = dict[str, Config]
#: Entries as the file stores them, by op name. They are validated when an op reads its own.
Sections = dict[str, dict[str, object]]


class Unusable(Exception):
    """Why a table cannot be read or written. It may be valid, so it is never overwritten."""


class Damaged(Unusable):
    """No version of pmpp wrote this, so the next save replaces it."""


@dataclass(frozen=True)
class Table:
    folder: Path
    card: str
    triton: str

    @staticmethod
    def of(device: torch.device) -> "Table":
        import triton

        card = card_of(device)
        name = torch.cuda.get_device_name(device) if device.type == "cuda" else "Interpreter"
        # The MIG slices of a card all have its name.
        name += f" sm_{card.arch} {card.num_sms} SMs"
        return Table(build.cache_folder() / "tuning", name, triton.__version__)

    @property
    def path(self) -> Path:
        stem = re.sub(r"[^a-z0-9._]+", "-", f"{self.card} triton {self.triton}".lower())
        return self.folder / f"{stem}.json"

    def read(self, op: Op) -> Entries:
        """The configs for `op`, or `Unusable`."""
        return _entries(op, self.sections().get(op.name, {}))

    def sections(self) -> Sections:
        """All of the table, or `Unusable`. No file is an empty table."""
        try:
            if self.path.exists() and not self.path.is_file():
                raise Unusable("it is not a regular file")
            content = json.loads(self.path.read_bytes())
        except (FileNotFoundError, NotADirectoryError):
            return {}
        except OSError as error:
            raise Unusable(f"it cannot be read ({error.strerror})") from error
        except (ValueError, RecursionError) as error:
            raise Damaged(f"it is not JSON ({error})") from error
        return self._parse(content)

    def add(self, op: Op, bucket: str, config: Config) -> None:
        """Saves one entry, beside whatever any process has saved by now."""
        try:
            self.folder.mkdir(parents=True, exist_ok=True)
            with FileLock(self.path.with_suffix(".guard")):
                sections, entries = {}, {}
                with contextlib.suppress(Damaged):
                    sections = self.sections()
                    entries = _entries(op, sections.get(op.name, {}))
                entries[bucket] = config
                sections[op.name] = {key: _stored(each) for key, each in sorted(entries.items())}
                ops = dict(sorted(sections.items()))
                content = {"format": FORMAT, "card": self.card, "triton": self.triton, "ops": ops}
                files.write_whole(self.path, f"{json.dumps(content, indent=1)}\n".encode())
        except OSError as error:
            raise Unusable(_unwritable(error.strerror)) from error

    def check_writable(self) -> None:
        """Raises if the folder would stop `add`, and writes nothing."""
        if reason := files.why_unwritable(self.folder):
            raise Unusable(_unwritable(reason))

    def _parse(self, content: object) -> Sections:
        content = _object(content, "it")
        version = content.get("format")
        if type(version) is not int or version < 1:
            raise Damaged(f"its format is {_shown(version)}")
        if version > FORMAT:
            raise Unusable(f"its format is {version}, from a newer pmpp; this one reads {FORMAT}")
        _require_fields(content, {"format", "card", "triton", "ops"}, "it")
        for name, expected in ("card", self.card), ("triton", self.triton):
            if content[name] != expected:
                raise Damaged(f"its {name} is {_shown(content[name])}, not {_shown(expected)}")
        ops = _object(content["ops"], '"ops"')
        return {name: _object(section, name) for name, section in ops.items()}


def _entries(op: Op, section: dict[str, object]) -> Entries:
    return {key: _config(op, each, f"{op.name} {_shown(key)}") for key, each in section.items()}


def _stored(config: Config) -> dict[str, object] | None:
    return config and {_STORED_AS.get(name, name): x for name, x in asdict(config).items()}


def _config(op: Op, fields: object, where: str) -> Config:
    if fields is None:
        return None
    space, fields = space_of(op), _object(fields, where)
    names = {_STORED_AS.get(name, name): name for name in space.VALUES}
    _require_fields(fields, set(names), where)
    for key, value in fields.items():
        values = space.VALUES[names[key]]
        # The type is compared too, since 1 == 1.0 == True.
        if not any(type(value) is type(each) and value == each for each in values):
            allowed = json.dumps(values)
            raise Damaged(f"{where} has {key} {_shown(value)}, which is not one of {allowed}")
    return space.Config(**{names[key]: value for key, value in fields.items()})


def _object(value: object, where: str) -> dict[str, object]:
    if not isinstance(value, dict):
        raise Damaged(f"{where} is {_shown(value)}, not an object")
    return value


def _require_fields(found: dict[str, object], expected: set[str], where: str) -> None:
    if unknown := found.keys() - expected:
        raise Damaged(f"{where} has the unknown field {_shown(min(unknown))}")
    if missing := expected - found.keys():
        raise Damaged(f"{where} lacks the field {_shown(min(missing))}")


def _shown(value: object) -> str:
    text = repr(value)
    return text if len(text) <= 80 else text[:77] + "..."


def _unwritable(reason: str | None) -> str:
    return f"it cannot be written ({reason}); set PMPP_CACHE_DIR to a folder that you can write to"
