"""Winners on disk, as JSON files that the cache never evicts. Every later release must read each format."""

import json
import re
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from itertools import chain
from pathlib import Path
from typing import Any, ClassVar

from pytile import version
from pytile.autotuner.candidates import Config
from pytile.autotuner.keys import described
from pytile.runtime import cache

Dropped = list[tuple[Config, str]]  # with the reasons


@dataclass(frozen=True)
class Winner:
    config: Config
    latency: float  # milliseconds
    ref_latency: float | None
    dropped: Dropped


class WinnerFile(ABC):
    """`fingerprint` covers what `key` cannot see, such as a helper's helpers, but only one release can compare it."""

    FORMAT: ClassVar[int]

    def __init__(self, name: str, key: str, fingerprint: Callable[[Config], str | None]) -> None:
        self.stem = re.sub(r"\W", "", name, flags=re.ASCII)[:64]
        self.path = cache.folder() / "tuned" / f"{self.stem}-{key[:32]}.json"
        self.fingerprint = fingerprint  # given the winner

    def load(self) -> Winner | None:
        """The key changes with things that no trace shows, such as a comment, so the fingerprint may find another."""
        others = self.path.parent.glob(f"{self.stem}-*.json")
        return next(filter(None, map(self._read, chain([self.path], others))), None)

    def _read(self, path: Path) -> Winner | None:
        """None if the file is missing, damaged, of an unknown format, or out of date."""
        try:
            stored = json.loads(path.read_bytes())
            if stored["format"] != self.FORMAT:
                return None
            (config, dropped), reference = self._decoded(stored), stored["ref_latency"]
            winner = Winner(config, float(stored["latency"]), None if reference is None else float(reference), dropped)
            is_inherited = path == self.path and stored["pytile"] != version.__version__
            is_current = is_inherited or stored["fingerprint"] == self.fingerprint(config)
            if stored["config"] != described(config) or not is_current:
                return None
        except (OSError, ValueError, LookupError, TypeError, AttributeError):
            return None
        if is_inherited:
            self.store(winner)  # with this release's fingerprint, so that later edits are noticed
        return winner

    def store(self, winner: Winner) -> None:
        header = {"format": self.FORMAT, "pytile": version.__version__, "fingerprint": self.fingerprint(winner.config)}
        result = {"config": described(winner.config), "latency": winner.latency, "ref_latency": winner.ref_latency}
        cache.keep(self.path, json.dumps(header | result | self._extras(winner), indent=2).encode() + b"\n")

    @abstractmethod
    def _decoded(self, stored: dict[str, Any]) -> tuple[Config, Dropped]: ...

    def _extras(self, winner: Winner) -> dict[str, object]:
        return {}


class ListedFile(WinnerFile):
    FORMAT = 1

    def __init__(self, name: str, key: str, fingerprint: str, configs: list[Config]) -> None:
        super().__init__(name, key, lambda _: fingerprint)
        self._configs = configs

    def _decoded(self, stored: dict[str, Any]) -> tuple[Config, Dropped]:
        by_position = dict(enumerate(self._configs))
        return by_position[stored["position"]], [(by_position[at], reason) for at, reason in stored["dropped"]]

    def _extras(self, winner: Winner) -> dict[str, object]:
        positions = {id(config): position for position, config in enumerate(self._configs)}
        dropped = [(positions[id(config)], reason) for config, reason in winner.dropped]
        return {"position": positions[id(winner.config)], "dropped": dropped}


class GuidedFile(WinnerFile):
    FORMAT = 2

    def __init__(
        self,
        name: str,
        key: str,
        fingerprint: Callable[[Config], str | None],
        choices: Mapping[str, Sequence[Any] | None],
    ) -> None:
        super().__init__(name, key, fingerprint)
        self._choices = choices  # None for a made-up count

    def _decoded(self, stored: dict[str, Any]) -> tuple[Config, Dropped]:
        return {name: self._value(name, value) for name, value in stored["config"].items()}, []

    def _value(self, name: str, stored: Any) -> object:
        if name == "pass_configs":
            return stored
        choices = self._choices[name]
        return choices[[described(it) for it in choices].index(stored)] if choices else int(stored)
