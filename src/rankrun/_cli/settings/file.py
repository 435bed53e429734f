"""Reads the tables of settings in a pyproject.toml, and checks each value as its flag would."""

import difflib
import os
import shlex
import sys
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

from rankrun._base.errors import UsageError
from rankrun._cli import parser
from rankrun._cli.flags import OWN, TORCHRUN
from rankrun._cli.submit import flags as submit
from rankrun._cli.syntax import Flag
from rankrun._model.option_kinds import PATH, PATHS
from rankrun._plan.options import OPTIONS

WITH_SETTINGS = ("submit", "doctor")  # the subcommands, each of which may also have a table of its own
_ALL = {flag.name.lstrip("-"): flag for flag in (*OWN, *TORCHRUN, *submit.FLAGS)}
# These say what to run or to print, which is for each command to say.
_ONLY_TYPED = {"c", "module", "no-python", "run-path", "dry-run", "json", "version", "help"}
_ONLY_TYPED |= {"profile", "no-settings", "in-job", "frozen"}
_ONLY_TYPED |= {"inject"}  # as a default it would meet every job, and so the one that is to resume
SETTABLE = {name: flag for name, flag in _ALL.items() if name not in _ONLY_TYPED}


class Layer(NamedTuple):
    """Holds one table."""

    place: str  # for people to read
    flags: dict[str, list[str]]  # by key, a word for each time that the flag is given; none takes it back


class Tables(NamedTuple):
    path: str
    layers: dict[tuple[str | None, str], Layer]  # by profile, if any, and subcommand, if any

    def of(self, profile: str | None, subcommand: str) -> list[Layer]:
        """Lists the tables of a profile, or else the general ones, with the one that wins first."""
        if profile is not None and (profile, "") not in self.layers:
            names = [name for name, part in self.layers if name is not None and not part]
            known = f"It has {', '.join(names)}." if names else "Add [tool.rankrun.profile.NAME] to it."
            raise UsageError(f"{self.path} has no profile {profile!r}. {_nearest(profile, names) or known}")
        keys = dict.fromkeys([(profile, subcommand), (profile, "")])
        return [self.layers[key] for key in keys if key in self.layers]


def read(files: Mapping[str, bytes]) -> Tables | None:
    """Returns the settings of the first file that has any. Raises UsageError."""
    for path, data in files.items():
        tools = _parse(data, path).get("tool")
        if isinstance(tools, dict) and "rankrun" in tools:
            return Tables(path, _layers(tools["rankrun"], path))
    return None


def _parse(data: bytes, path: str) -> dict[str, Any]:
    try:  # only here, since a host that rankrun has brought itself to may have no parser, and needs none
        if sys.version_info >= (3, 11):
            import tomllib
        else:
            import tomli as tomllib
    except ImportError:
        raise UsageError(
            f"to read {path}, this Python needs tomli. Install it, or give --no-settings."
        ) from None
    try:
        return dict(tomllib.loads(data.decode("utf-8-sig"), parse_float=str))
    except UnicodeDecodeError:
        raise UsageError(f"{path} is not UTF-8. Save it so, or give --no-settings.") from None
    except tomllib.TOMLDecodeError as error:
        raise UsageError(f"{path} is not valid TOML: {error}. Correct it, or give --no-settings.") from None


def _layers(top: object, path: str) -> dict[tuple[str | None, str], Layer]:
    general = _table(top, "tool.rankrun", path)
    profiles = _table(general.pop("profile", {}), "tool.rankrun.profile.NAME", path)
    layers = {}
    for profile, content in [(None, general), *profiles.items()]:
        name = "tool.rankrun" if profile is None else f"tool.rankrun.profile.{profile}"
        table = _table(content, name, path)
        for part in WITH_SETTINGS:
            inner = _table(table.pop(part, {}), f"{name}.{part}", path)
            layers[profile, part] = _layer(inner, f"{name}.{part}", path)
        layers[profile, ""] = _layer(table, name, path)
    return layers


def _table(content: object, name: str, path: str) -> dict[str, Any]:
    if not isinstance(content, dict):
        raise UsageError(f"{path} has a value where a table belongs. Write [{name}], and settings below it.")
    return dict(content)


def _layer(table: Mapping[str, Any], name: str, path: str) -> Layer:
    place = f"[{name}] in {path}"
    try:
        flags = dict(_setting(key, value, os.path.dirname(path)) for key, value in table.items())
        values, _ = submit.SYNTAX.split([word for words in flags.values() for word in words])
        parser.options_of(values)
        submit.check_ranges(values)
    except UsageError as error:
        raise UsageError(f"{place}: {error}") from None
    return Layer(place, flags)


def _setting(key: str, value: Any, folder: str) -> tuple[str, list[str]]:
    """Returns the key of a setting's flag, and its words."""
    name = key.replace("_", "-")
    if name in _ONLY_TYPED:
        raise UsageError(f"{key} is no setting. Give {_ALL[name].name} on the command line.")
    if name not in SETTABLE:
        near = _nearest(name.lstrip("-").lower(), [*SETTABLE, "profile", *WITH_SETTINGS])
        cure = near or "The settings are named as the flags of rankrun --help and rankrun submit --help."
        raise UsageError(f"there is no setting {key!r}. {cure}")
    flag = SETTABLE[name]
    if value is False:
        opposite = SETTABLE.get(flag.key if flag.turns_off else f"no-{name}")
        return flag.key, [opposite.name] if opposite else []
    if not flag.metavar:
        if value is not True:
            raise UsageError(f"{key} must be true or false, with no quotes.")
        return flag.key, [flag.name]
    texts = _texts(flag, key, value)
    if flag.key in OPTIONS and OPTIONS[flag.key].kind in (PATH, PATHS):
        texts = [_from_here(flag.key, text, folder) for text in texts]
    return flag.key, [f"{flag.name}={text}" for text in texts]


def _texts(flag: Flag, key: str, value: Any) -> list[str]:
    """Spells a value as it would be typed, once for each time that the flag would be given."""
    if isinstance(value, dict) and flag.metavar.startswith("K=V"):
        value = [f"{name}={_text(flag, f'{key}.{name}', one)}" for name, one in value.items()]
    if isinstance(value, list):
        texts = [_text(flag, key, one) for one in value]
        if flag.repeats:
            return texts
        if flag.metavar == "WORDS":
            return [shlex.join(texts)]
        if flag.metavar.endswith(("LIST", ",...")):
            return [",".join(texts)]
    return [_text(flag, key, value)]


def _text(flag: Flag, key: str, value: object) -> str:
    if isinstance(value, bool | list | dict) or "\0" in str(value):
        raise UsageError(f"{key} takes a number or a text in quotes, as in {flag.name} {flag.metavar}.")
    return str(value)


def _from_here(key: str, text: str, folder: str) -> str:
    """Turns a path from the file's folder into one from the working folder, which holds in a copy too."""
    text = os.path.expanduser(text)
    path = os.path.join(folder, text)
    if key == "python":  # a bare name is one to look up, and nodes start the rest from anywhere
        return os.path.normpath(path) if "/" in text else text
    is_name = key == "image" and not text.startswith(".") and not os.path.exists(path)  # in a registry
    if is_name or not text or os.path.isabs(text) or folder == os.getcwd():
        return text
    return os.path.join(os.path.relpath(folder), text)


def _nearest(name: str, known: Iterable[str]) -> str:
    return "".join(f"Did you mean {near}?" for near in difflib.get_close_matches(name, list(known), 1))
