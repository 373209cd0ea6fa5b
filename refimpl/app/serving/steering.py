"""What a request does to the logits before the sampler sees them: a bias, a grammar's mask, and min-p."""

import math
from functools import cached_property

import numpy as np
from llguidance import LLMatcher, LLTokenizer

from refimpl.app.serving.request import Request
from refimpl.checkpoints.tokenizer import Tokenizer
from refimpl.context import Context
from refimpl.support.errors import KVFlashError


class Vocabulary:
    """The bytes of each token, as llguidance reads them from the tokenizer."""

    def __init__(self, tokenizer: Tokenizer, stop_ids: frozenset[int]) -> None:
        self._tokenizer, self._stop_ids = tokenizer, stop_ids

    @cached_property
    def tokens(self) -> LLTokenizer:
        try:
            return LLTokenizer(self._tokenizer.to_json(), eos_token=min(self._stop_ids, default=None))
        except ValueError as error:
            raise KVFlashError(f"logprobs and constrained output need a tokenizer of bytes: {error}") from error

    def spell(self, token: int) -> bytes:
        return self.tokens.decode_bytes([token]) if self._tokenizer.is_spelled(token) else b""

    def matcher(self, lark: str) -> LLMatcher:
        """A parser that tracks an answer through this grammar."""
        matcher = LLMatcher(self.tokens, lark, log_level=0)
        matcher.compute_bitmask()
        if matcher.is_error():
            raise KVFlashError(f"no answer can be held to these schemas: {_reason(matcher)}")
        return matcher


class Steering:
    """The `constrain` hook of `Context.generate`, for one answer.

    It sees only the tokens that are really in the text, and never a guess. So speculation changes nothing.
    """

    def __init__(self, context: Context, request: Request, matcher: LLMatcher | None) -> None:
        self._context, self._matcher, self._read = context, matcher, len(context)
        self._biased, self._bias = list(request.logit_bias), np.array([*request.logit_bias.values()], np.float32)
        temperature = request.sampling.get("temperature", 0)
        self._margin = -temperature * math.log(request.min_p) if temperature and request.min_p else None

    @property
    def is_needed(self) -> bool:
        return bool(self._matcher or self._biased or self._margin is not None)

    def __call__(self, logits: np.ndarray) -> np.ndarray:
        """[V] -> [V]."""
        logits = (
            np.where(self._allowed(self._matcher, len(logits)), logits, -np.inf) if self._matcher else logits.copy()
        )
        logits[self._biased] += self._bias
        if self._margin is not None:  # a token that is this far below the best has min_p of its probability
            logits[logits < logits.max() - self._margin] = -np.inf
        return logits

    def _allowed(self, matcher: LLMatcher, size: int) -> np.ndarray:
        """bool [V]. The model may stop just where the grammar may."""
        matcher.consume_tokens(self._context.tokens_from(self._read))
        self._read, bits = len(self._context), np.frombuffer(matcher.compute_bitmask(), np.uint8)
        if matcher.is_error():
            raise KVFlashError(f"the answer could not be held to its schema: {_reason(matcher)}")
        allowed = np.unpackbits(bits, count=size, bitorder="little").astype(bool)
        allowed[[id_ for id_ in self._context.model.stop_ids if id_ < size]] = matcher.is_accepting()
        return allowed


def _reason(matcher: LLMatcher) -> str:
    """Only the start of its message, as the rest quotes the answer and the grammar."""
    return matcher.get_error().partition("\n")[0].partition('"')[0][:200]
