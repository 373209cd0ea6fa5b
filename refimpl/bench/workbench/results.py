"""The results of `bench recall` as a JSON file. It is rewritten after every arm, and a rerun goes on from it."""

import json
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from refimpl.bench.workbench.trials import Outcome
from refimpl.paging.settings import Settings
from refimpl.support.errors import KVFlashError
from refimpl.support.output_files import Kind, writing

FORMAT, VERSION = "kvflash-recall", 2  # 2 adds the fields that have defaults, in `Arm` and `Outcome`
RESULTS = Kind("from `bench recall`", rb'\s*\{.*"format": ?"%s"' % FORMAT.encode())


class Arm(NamedTuple):
    """One policy on one task's texts. For a user's question, `length` is 0 and `seed` is its number."""

    length: int
    seed: int
    kv: str
    pool: int | None
    policy: str
    task: str = "planted"
    tau: int = Settings.tau
    chunk: int = Settings.chunk
    tail: int = Settings.tail
    exact: bool = False

    @property
    def paging(self) -> dict[str, Any]:
        """Arms of one text that agree in these, and in `pool`, can share its prefill."""
        return {"tau": self.tau, "chunk": self.chunk, "tail": self.tail, "exact": self.exact}


@dataclass
class Results:
    setup: dict[str, Any]  # what all arms have in common. A run with another setup may not add to them
    about: dict[str, str]  # names, for the reader
    outcomes: dict[Arm, list[Outcome]] = field(default_factory=dict)
    origins: dict[Arm, str] = field(default_factory=dict)  # a hash of the policy's file or drafter, if it has one

    def save(self, path: Path) -> None:
        arms = [
            arm._asdict() | {"origin": self.origins[arm], "outcomes": [asdict(outcome) for outcome in outcomes]}
            for arm, outcomes in self.outcomes.items()
        ]
        contents = {"format": FORMAT, "version": VERSION, "about": self.about, "setup": self.setup, "arms": arms}
        with writing(path):
            path.parent.mkdir(parents=True, exist_ok=True)
        RESULTS.write(path, json.dumps(contents).encode() + b"\n")

    @classmethod
    def load(cls, path: Path) -> "Results":
        try:
            contents = json.loads(path.read_bytes())
            if contents["format"] != FORMAT:
                raise ValueError("another format")
            if contents["version"] not in (1, VERSION):
                raise KVFlashError(
                    f"{path} has format version {contents['version']} and this kvflash reads up to {VERSION}; "
                    "upgrade, or choose another --out"
                )
            results = cls(dict(contents["setup"]), dict(contents["about"]))
            if not isinstance(results.about["machine"], str):
                raise ValueError("no machine is named")
            for entry in contents["arms"]:
                arm = Arm(**{name: entry[name] for name in Arm._fields if name in entry})
                results.outcomes[arm] = [Outcome(**outcome) for outcome in entry["outcomes"]]
                results.origins[arm] = entry["origin"]
        except OSError as error:
            raise KVFlashError(f"cannot read {path}: {error.strerror}") from error
        except (ValueError, TypeError, KeyError) as error:
            raise KVFlashError(f"{path} is damaged or not from `bench recall`; choose another --out") from error
        return results
