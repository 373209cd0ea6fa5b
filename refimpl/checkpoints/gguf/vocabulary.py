"""A tokenizer, built from the vocabulary in a GGUF file's keys. A token's id is its place in the list."""

from typing import Any
from weakref import WeakValueDictionary

import numpy as np
import tokenizers
from tokenizers import AddedToken, Regex, decoders, normalizers, pre_tokenizers

from refimpl.checkpoints.config import Config, eos_ids
from refimpl.checkpoints.gguf.header import Strings
from refimpl.checkpoints.gguf.merges import all_cuts
from refimpl.checkpoints.tokenizer import Tokenizer
from refimpl.support.errors import KVFlashError

NORMAL, UNKNOWN, CONTROL, USER_DEFINED, UNUSED = 1, 2, 3, 4, 5  # the values of `token_type`
SPACE = "\N{LOWER ONE EIGHTH BLOCK}"  # SentencePiece's spelling of one
NAMED = {"bos_token": "bos", "eos_token": "eos", "unk_token": "unknown", "pad_token": "padding"}  # for templates
ENDS_OF_TEXT = [
    "<|im_end|>", "<|endoftext|>", "<|eot_id|>", "<|eom_id|>", "<|end_of_text|>", "<end_of_turn>", "<eos>", "<turn|>",
    "<|tool_response>",
]  # fmt: skip


def _words(letter: str = r"\p{L}", number: str = r"\p{N}") -> str:
    """The pattern that cuts a text into words before any merge. Models differ in what they take for letters."""
    return (
        rf"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{{L}}\p{{N}}]?[{letter}]+|{number}| ?[^\s{letter}\p{{N}}]+[\r\n]*"
        r"|\s*[\r\n]+|\s+(?!\S)|\s+"
    )


# A file names its pre-tokenizer, and does not describe it. Each name -> its patterns, applied in turn.
LLAMA3 = ("llama-bpe", "llama3", "llama-v3")
WHOLE_WORDS = (*LLAMA3, "smaug-bpe")  # a word that is a token is not merged. The last is SmolLM3's, and has no BOS
PRE_TOKENIZERS = {
    "qwen2": [_words()],
    "deepseek-r1-qwen": [_words()],
    "qwen35": [_words(letter=r"\p{L}\p{M}")],
    "laguna": [r"[^\n]+|\n+", _words()],
    "smollm": [r"\p{N}", r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+"],
} | {name: [_words(number=r"\p{N}{1,3}")] for name in WHOLE_WORDS}

_in_use: WeakValueDictionary[Any, Tokenizer] = WeakValueDictionary()  # building Gemma's takes a second and 100 MiB


class Vocabulary(Config):
    """The keys that begin with `tokenizer.`, less that and any `ggml.`."""

    def __init__(self, keys: dict[str, Any], file_name: str) -> None:
        own = {key: value for key, value in keys.items() if key.startswith("tokenizer.")}
        super().__init__({k.removeprefix("tokenizer.").removeprefix("ggml."): v for k, v in own.items()}, file_name)

    def tokenizer(self, needs_bos: bool) -> Tokenizer | None:
        if self._text("model") in (None, "none", "no_vocab"):
            return None
        identity = needs_bos, *((k, v.tobytes() if isinstance(v, np.ndarray) else v) for k, v in self.values.items())
        if (tokenizer := _in_use.get(identity)) is None:
            tokenizer = _in_use[identity] = self._build(needs_bos)
        return tokenizer

    def stop_ids(self, tokenizer: Tokenizer | None) -> frozenset[int]:
        """The file's one EOS is too few, as a turn often ends with another token. Those are known by their text."""
        named = [self._id(f"{name}_token_id") for name in ("eos", "eot", "eom")]
        named += eos_ids(self.numbers_in("eos_token_ids"))  # Ollama's
        texts = ENDS_OF_TEXT + ["</assistant>"] * (self._text("pre") == "laguna")
        spelled = [tokenizer.id_of(text) for text in texts] if tokenizer else []
        return frozenset(id_ for id_ in named + spelled if id_ is not None)

    def numbers_in(self, key: str) -> Any:
        """The key's value as JSON would have it, for the checks that config.json's values get."""
        return value.tolist() if isinstance(value := self.get(key), np.ndarray) else value

    def _build(self, needs_bos: bool) -> Tokenizer:
        for key in self.values:
            if key.startswith("normalizer.") and key != "normalizer.nfc" and self.numbers_in(key):
                raise KVFlashError(f"{self.origin} has tokenizer.ggml.{key}, and kvflash knows only normalizer.nfc")
        model, tokens = self._text("model"), self._strings("tokens")
        kinds = self._numbers("token_type", len(tokens), default=NORMAL)
        ids = {tokens[id_]: id_ for id_ in np.flatnonzero(kinds != UNUSED).tolist()}
        if model == "gpt2":
            parsing = self._byte_level(ids)
        elif model == "gemma4":
            parsing = self._sentence_piece(ids, self._merges(), prefix_by_default=False)
        elif model == "llama":
            by_score = np.argsort(-self._numbers("scores", len(tokens)).astype(np.float64), kind="stable")
            by_score = by_score[kinds[by_score] != UNUSED]
            merges = all_cuts(np.array(tokens, object)[by_score], joinable=kinds[by_score] == NORMAL)
            parsing = self._sentence_piece(ids, merges, prefix_by_default=True)
        else:
            raise KVFlashError(f"{self.origin} has the unknown tokenizer {model!r}; kvflash reads gpt2, llama, gemma4")

        # These are cut out of a text before anything else. User-defined ones, such as <think>, survive decoding.
        added = np.flatnonzero(np.isin(kinds, (UNKNOWN, CONTROL, USER_DEFINED)))
        special = (kinds != USER_DEFINED).tolist()
        parsing.add_tokens([AddedToken(tokens[id_], normalized=False, special=special[id_]) for id_ in added])
        named_ids = {name: self._id(f"{key}_token_id") for name, key in NAMED.items()}
        named_tokens = {name: tokens[id_] for name, id_ in named_ids.items() if id_ is not None}
        adds_bos = needs_bos or self.flag("add_bos_token", model == "llama" or self._text("pre") in LLAMA3)
        bos = self.count("bos_token_id", least=0) if adds_bos else None
        return Tokenizer(parsing, named_tokens, self._text("chat_template"), bos, self._text("chat_template.tool_use"))

    def _byte_level(self, ids: dict[str, int]) -> tokenizers.Tokenizer:
        if (name := self._text("pre")) not in PRE_TOKENIZERS:
            what = "names no pre-tokenizer" if name is None else f"has the unknown pre-tokenizer {name[:80]!r}"
            raise KVFlashError(f"{self.origin} {what}; kvflash knows {', '.join(PRE_TOKENIZERS)}")
        parsing = self._bpe(ids, self._merges(), ignore_merges=name in WHOLE_WORDS)
        splits = [pre_tokenizers.Split(Regex(pattern), "isolated") for pattern in PRE_TOKENIZERS[str(name)]]
        to_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
        parsing.pre_tokenizer, parsing.decoder = pre_tokenizers.Sequence([*splits, to_bytes]), decoders.ByteLevel()
        if self.flag("normalizer.nfc", "qwen" in str(name)):
            parsing.normalizer = normalizers.NFC()
        return parsing

    def _sentence_piece(
        self, ids: dict[str, int], merges: list[tuple[str, str]], prefix_by_default: bool
    ) -> tokenizers.Tokenizer:
        parsing, prefixed = self._bpe(ids, merges, byte_fallback=True), self.flag("add_space_prefix", prefix_by_default)
        from_text = [normalizers.Prepend(SPACE)] * prefixed + [normalizers.Replace(" ", SPACE)]
        parsing.normalizer = normalizers.Sequence(from_text)
        to_text = [decoders.Replace(SPACE, " "), decoders.ByteFallback(), decoders.Fuse()]
        parsing.decoder = decoders.Sequence(to_text + [decoders.Strip(" ", left=1)] * prefixed)
        return parsing

    def _bpe(self, ids: dict[str, int], merges: list[tuple[str, str]], **options: bool) -> tokenizers.Tokenizer:
        try:
            return tokenizers.Tokenizer(tokenizers.models.BPE(ids, merges, **options))
        except Exception as error:  # the library raises nothing narrower
            raise KVFlashError(f"the merges in {self.origin} do not fit its tokens ({str(error)[:200]!r})") from error

    def _merges(self) -> list[tuple[str, str]]:
        """Each is stored as its two halves with a space between. The first half may itself be a space."""
        return [(merge[: (cut := merge.find(" ", 1))], merge[cut + 1 :]) for merge in self._strings("merges")]

    def _id(self, key: str) -> int | None:
        tokens = self.get("tokens")
        most = tokens.count - 1 if isinstance(tokens, Strings) else 2**31 - 1
        return self.count(key, least=0, most=most) if key in self else None

    def _text(self, key: str) -> str | None:
        if not isinstance(value := self.get(key), str | None):
            raise KVFlashError(f"the tokenizer's {key} in {self.origin} must be a string")
        return value

    def _strings(self, key: str) -> list[str]:
        if not isinstance(value := self.get(key), Strings):
            raise KVFlashError(f"{self.origin} has no list of strings tokenizer.ggml.{key}")
        try:
            return value.decoded()
        except UnicodeDecodeError as error:
            raise KVFlashError(f"tokenizer.ggml.{key} in {self.origin} is not UTF-8; download it again") from error

    def _numbers(self, key: str, count: int, default: int | None = None) -> np.ndarray:
        value = self.get(key, None if default is None else np.full(count, default))
        if not isinstance(value, np.ndarray) or len(value) != count:
            raise KVFlashError(f"tokenizer.ggml.{key} in {self.origin} must hold a number for each of {count:,} tokens")
        return value
