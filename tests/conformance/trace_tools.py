"""Traces to test with: the sample of version 1, and those of a pager that is not ours."""

import json
import math
import random
from pathlib import Path

SAMPLE = Path(__file__).parent / "samples" / "trace-v1.jsonl"
HEADER = {"format": "kvflash-trace", "version": 1, "blocks": 6, "chunk": 4, "sinks": 1, "tail": 2}


def read(path):
    return [json.loads(line) for line in path.read_text(encoding="utf-8").splitlines()]


def write(path, lines):
    path.write_text("".join(json.dumps(line) + "\n" for line in lines), encoding="utf-8")
    return path


def strangers_trace(seed, chunks=25):
    """It takes any free block, breaks ties by chance, and orders the moves of a reselect by chance."""
    rng, lines, block_of, scores = random.Random(seed), [HEADER], {}, {}

    def move(event, chunk, position):
        if event != "page_out":
            block_of[chunk] = rng.choice(sorted(set(range(6)) - set(block_of.values())))
        block = block_of.pop(chunk) if event == "page_out" else block_of[chunk]
        lines.append({"event": event, "position": position, "chunk": chunk, "block": block})

    def worth(chunk):
        score = scores.get(chunk, 100 + chunk)
        return -math.inf if score is None else score, rng.random()

    for newest in range(chunks):
        competing = range(1, newest - 2)
        if len(block_of) == 6:
            move("page_out", min(block_of.keys() & competing, key=worth), 4 * newest)
        move("open", newest, 4 * newest)
        for position in sorted(rng.choices([4 * newest + 1, 4 * newest + 4], k=rng.randrange(3) * (newest >= 6))):
            given = rng.choices([-1, -1, -2, None], k=newest + 1)
            lines.append({"event": "reselect", "position": position, "scores": given})
            scores = {chunk: given[chunk] for chunk in competing}
            best = set(sorted(competing, key=worth)[-2:])
            for event, movers in [("page_out", (block_of.keys() & competing) - best), ("page_in", best - {*block_of})]:
                for chunk in rng.sample(sorted(movers), len(movers)):
                    move(event, chunk, position)
    return lines
