"""Finds what has been changed in modules that were already loaded, and can take that back or repeat it.

It looks at a module's variables, its classes, and the dicts, lists and sets that those hold. What lies
deeper, or inside another object, is not seen.
"""

import sys
from collections import OrderedDict, defaultdict
from collections.abc import Iterable, Iterator
from contextlib import suppress
from itertools import compress
from operator import ne
from types import MappingProxyType
from typing import Any, NamedTuple

from rankrun._warm.origins import is_module, namespace, top
from rankrun._warm.shims import dict_versions, lazy_imports

_CONTAINERS = {dict, defaultdict, OrderedDict, list, set}
_NOTHING: Any = object()


class Edit(NamedTuple):
    """One entry of a namespace, class or container that has changed."""

    name: str  # dotted, of the variable that is or holds the entry
    target: Any
    key: Any  # in a list, the index of a new item
    old: Any
    new: Any

    @property
    def is_private(self) -> bool:
        return self.name.rpartition(".")[2].startswith("_") and not is_module(self.new)

    @property
    def is_resolution(self) -> bool:
        """Whether Python has only put in the place of a `lazy import` what that stands for."""
        return lazy_imports.stands_for(self.old, self.new)

    def collides(self) -> bool:
        """Whether someone else has meanwhile changed the entry that this would change."""
        now = _view(self.target).get(self.key, _NOTHING) if isinstance(self.target, dict | type) else self.old
        if self.old is _NOTHING or now is self.old or now is self.new:
            return False
        return top(str(getattr(now, "__module__", ""))) != "rankrun"  # a rank has hooks that a scout has not

    def apply(self) -> None:
        self._put(self.old, self.new)

    def revert(self) -> None:
        self._put(self.new, self.old)

    def _put(self, old: Any, new: Any) -> None:
        target = self.target
        with suppress(KeyError, AttributeError, TypeError):
            if isinstance(target, type):
                type.__delattr__(target, self.key) if new is _NOTHING else type.__setattr__(
                    target, self.key, new
                )
            elif isinstance(target, dict):
                target.pop(self.key) if new is _NOTHING else target.__setitem__(self.key, new)
            elif isinstance(target, set):
                target.discard(old) if new is _NOTHING else target.add(new)
            elif new is _NOTHING:
                target[:] = [item for item in target if item is not old]
            else:
                target.insert(len(target) if self.key is None else self.key, new)


class Snapshot:
    """Copies of some namespaces and containers, to compare them with later."""

    def __init__(self) -> None:
        self._names: list[str] = []
        self._targets: list[Any] = []
        self._views: list[Any] = []
        self._copies: list[Any] = []
        self._namespaces: set[int] = set()
        self._tagged: list[int] = []  # the indexes of those that tell of their own changes
        self._places: list[int] = []
        self._tags: list[int] = []
        self._untagged: list[int] = []

    def add(self, name: str, target: Any, *, is_namespace: bool = False) -> None:
        view, index = _view(target), len(self._names)
        place = dict_versions.place_of(view)
        self._tags += dict_versions.read([place] if place else [])
        if is_namespace:
            self._namespaces.add(index)
        self._names.append(name)
        self._targets.append(target)
        self._views.append(view)
        self._copies.append(view.copy())
        # Last, since another thread's import may be asking for the edits.
        if place:
            self._tagged.append(index)
            self._places.append(place)
        else:
            self._untagged.append(index)

    def add_module(self, name: str, module: object, *, deeply: bool) -> None:
        variables = namespace(module)
        self.add(name, variables, is_namespace=True)
        for key, value in list(variables.items()) if deeply else ():
            kind = type(value)
            if kind in _CONTAINERS:
                if not key.startswith("__"):
                    self.add(f"{name}.{key}", value)
            elif issubclass(kind, type) and _view(value).get("__module__") == name:
                self.add(f"{name}.{key}", value, is_namespace=True)
                for inner, held in _view(value).items():
                    if type(held) in _CONTAINERS and not inner.startswith("__"):
                        self.add(f"{name}.{key}.{inner}", held)

    def edits(self) -> list[Edit]:
        """Returns what has changed since the last call, or since it was added."""
        found: list[Edit] = []
        for index in self._suspects():
            if not _same(view := self._views[index], copy := self._copies[index]):
                name, target = self._names[index], self._targets[index]
                now = self._copies[index] = view.copy()
                is_namespace = index in self._namespaces
                found += (
                    Edit(f"{name}.{key}" if is_namespace else name, target, key, old, new)
                    for key, old, new in _differences(copy, now)
                    if not (is_namespace and key == "__warningregistry__")
                )
        return found

    def _suspects(self) -> list[int]:
        """Lists the indexes of all that may have changed since the last call."""
        old, self._tags = self._tags, dict_versions.read(self._places)
        suspects = list(compress(self._tagged, map(ne, old, self._tags))) if old != self._tags else []
        views, copies = ([*map(each.__getitem__, self._untagged)] for each in (self._views, self._copies))
        return suspects if _same(views, copies) else sorted(suspects + self._untagged)


class LoadedModules:
    """A snapshot of every loaded module, by package, so that only those that an import used are compared."""

    def __init__(self) -> None:
        self._packages: dict[str, Snapshot] = defaultdict(Snapshot)
        self._known: set[str] = {"__main__", "__mp_main__"}

    def add(self, modules: dict[str, Any]) -> None:
        for name in modules.keys() - self._known:
            self._known.add(name)
            if top(name) != "rankrun":
                # The standard library's containers are caches, and tables that its own modules add to.
                is_library = top(name) not in sys.stdlib_module_names
                self._packages[top(name)].add_module(name, modules[name], deeply=is_library)

    def edits(self, packages: Iterable[str] | None = None) -> list[Edit]:
        names = self._packages.keys() if packages is None else self._packages.keys() & packages
        # Two modules may hold one container.
        edits = {
            (id(edit.target), id(edit.key), id(edit.old), id(edit.new)): edit
            for name in sorted(names)
            for edit in self._packages[name].edits()
            if edit.target is not sys.modules
        }
        return list(edits.values())


def _view(target: Any) -> Any:
    view: MappingProxyType[str, Any] | None = None
    if issubclass(type(target), type):
        view = type.__getattribute__(target, "__dict__")
    return target if view is None else view


def _same(view: Any, copy: Any) -> bool:
    """Compares at C's speed, which takes an object for equal to itself without asking it."""
    try:
        return bool(view == copy)
    except Exception:
        return False  # an entry has become another tensor, or the like


def _differences(old: Any, new: Any) -> Iterator[tuple[Any, Any, Any]]:
    if isinstance(old, dict):
        for key in {**old, **new}:
            if (before := old.get(key, _NOTHING)) is not (after := new.get(key, _NOTHING)):
                yield key, before, after
        return
    had, has = set(map(id, old)), set(map(id, new))
    yield from ((None, item, _NOTHING) for item in old if id(item) not in has)
    last_kept = max((index for index, item in enumerate(new) if id(item) in had), default=-1)
    for index, item in enumerate(new):
        if id(item) not in had:
            yield index if index < last_kept else None, _NOTHING, item


def is_addition(edit: Edit) -> bool:
    return edit.old is _NOTHING
