"""Measure what each KV format costs in accuracy: the KL divergence from f32 on prose, with nothing evicted."""

import argparse
import json

import numpy as np

from refimpl.bench.workbench.intervals import bootstrap
from refimpl.bench.workbench.trials import divergence, prefilled
from refimpl.cache.model_cache import paged_layers
from refimpl.models.load import load_model
from refimpl.models.model import Model
from refimpl.ops.formats.kv import FORMATS
from refimpl.support.display import note, table
from refimpl.support.errors import KVFlashError, whole_number
from refimpl.support.text_files import read_text

REFERENCE = "f32"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add, others = parser.add_argument, [name for name in FORMATS if name != REFERENCE]
    add("model", metavar="MODEL", help="a folder, a GGUF file or a Hugging Face id")
    add("--filler", required=True, metavar="FILE", help="real prose, as UTF-8 text")
    add("--kv", nargs="+", choices=others, help="default: all that the model's head size allows")
    add("--length", type=int, default=1024, metavar="N", help="tokens in each text (default: %(default)s)")
    add("--scored", type=int, default=128, metavar="N", help="how many of its last count (default: %(default)s)")
    add("--texts", type=int, default=4, metavar="N", help="spread evenly over the filler (default: %(default)s)")
    add("--device", choices=["cpu", "cuda"], default="cpu", help="default: %(default)s")
    add("--json", action="store_true", help="print each text's figures as one JSON object")


def run(args: argparse.Namespace) -> None:
    scored, count = whole_number("--scored", args.scored, least=1), whole_number("--texts", args.texts, least=1)
    length, filler = whole_number("--length", args.length, least=scored + 1), read_text(args.filler)
    model = load_model(args.model, args.device)
    size = paged_layers(model.layout)[1].heads.size
    formats = args.kv or [name for name, kv in FORMATS.items() if name != REFERENCE and size % kv.group == 0]
    bits = {name: 8 * FORMATS[name].row_bytes(size) / size for name in formats}

    figures: dict[str, dict[str, list[float]]] = {name: {"divergence": [], "same_top": []} for name in bits}
    for number, ids in enumerate(_texts(model, filler, length, count), start=1):
        note(f"text {number} of {count}")
        reference = _last_logits(model, ids, scored, REFERENCE)
        for name, own in figures.items():
            logits = _last_logits(model, ids, scored, name)
            own["divergence"].append(divergence(reference, logits))
            own["same_top"].append(float(np.mean(logits.argmax(axis=-1) == reference.argmax(axis=-1))))

    if args.json:
        print(json.dumps({"model": model.name, "length": length, "scored": scored, "formats": figures}))
        return
    rows = [
        [name, f"{bits[name]:g}", bootstrap(own["divergence"]).show(".2g"), bootstrap(own["same_top"]).show(".1%")]
        for name, own in figures.items()
    ]
    print(f"{model.name}: the last {scored} of {length:,} tokens, in {count} texts")
    print(table(["format", "bits", f"KL from {REFERENCE}, nats", "same top token"], rows))
    print("[low, high] is a 95% bootstrap interval over the texts.")


def _texts(model: Model, filler: str, length: int, count: int) -> list[list[int]]:
    """Stretches that do not overlap, each after the BOS token if the model has one."""
    if model.tokenizer is None:
        raise KVFlashError(f"{model.name} has no tokenizer, so it cannot read the filler")
    share, start = len(filler) // count, model.tokenizer.encode_raw("")
    texts = [(start + model.tokenizer.encode(filler[number * share :][:share]))[:length] for number in range(count)]
    if min(map(len, texts)) < length:
        raise KVFlashError(f"the filler is too short for {count} texts of {length:,} tokens; lower --texts or --length")
    return texts


def _last_logits(model: Model, ids: list[int], scored: int, kv: str) -> np.ndarray:
    """-> [scored, V]."""
    logits = prefilled(model, ids[:-scored], None, kv, len(ids)).feed(ids[-scored:], all_logits=True)
    if not np.isfinite(logits).all():
        raise KVFlashError(f"the logits of {model.name} are not finite in {kv}, so nothing can be measured")
    return logits
