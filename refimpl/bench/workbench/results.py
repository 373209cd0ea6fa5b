"""The results of `bench recall` as a JSON file. It is rewritten after every arm, and a rerun goes on from it."""

import json
import os
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from refimpl.bench.workbench.trials import Outcome
from refimpl.errors import KVFlashError
from refimpl.text_files import writing

FORMAT, VERSION = "kvflash-recall", 1


class Arm(NamedTuple):
    """One policy on one text."""

    length: int
    seed: int
    kv: str
    pool: int | None
    policy: str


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
        partial = path.with_name(f"{path.name}.partial")
        with writing(path):
            path.parent.mkdir(parents=True, exist_ok=True)
            partial.write_text(json.dumps(contents) + "\n", encoding="utf-8")
            os.replace(partial, path)  # in one step, so that an interruption leaves the earlier file whole

    @classmethod
    def load(cls, path: Path) -> "Results":
        try:
            contents = json.loads(path.read_bytes())
            if contents["format"] != FORMAT:
                raise ValueError("another format")
            if contents["version"] != VERSION:
                raise KVFlashError(
                    f"{path} has format version {contents['version']} and this kvflash reads {VERSION}; "
                    "upgrade, or choose another --out"
                )
            results = cls(dict(contents["setup"]), dict(contents["about"]))
            for entry in contents["arms"]:
                arm = Arm(*(entry[name] for name in Arm._fields))
                results.outcomes[arm] = [Outcome(**outcome) for outcome in entry["outcomes"]]
                results.origins[arm] = entry["origin"]
        except OSError as error:
            raise KVFlashError(f"cannot read {path}: {error.strerror}") from error
        except (ValueError, TypeError, KeyError) as error:
            raise KVFlashError(f"{path} is damaged or not from `bench recall`; choose another --out") from error
        return results
