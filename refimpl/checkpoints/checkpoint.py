"""What a checkpoint is, whatever its container. Settings and tensors always go by their Hugging Face names."""

from typing import Any, Protocol

import numpy as np

from refimpl.checkpoints.config import Config
from refimpl.checkpoints.stored_types import Shape
from refimpl.checkpoints.tokenizer import Tokenizer
from refimpl.ops.formats.weights import QuantisedMatrix


class Listing:
    """What is known of a model's tensors without reading any. This one lists none, and takes all to be of one type."""

    def __init__(self, assumed: str = "bf16") -> None:
        self.assumed = assumed

    def __contains__(self, name: str) -> bool:
        return False

    def stored_type(self, name: str, shape: Shape) -> str:
        """Such as "bf16" or "q4_k". A listing of real files refuses a tensor that is missing or has another shape."""
        return self.assumed

    def column_grid(self, name: str) -> tuple[int, int] | None:
        """For a matrix whose columns are stored out of order: they form a grid of so many runs, stored transposed."""
        return None

    def refuse_left_overs(self) -> None:
        """Called once a model has asked for the type of every tensor that it needs."""


class Tensors(Listing):
    """A listing whose tensors can be read."""

    def tensor(self, name: str, shape: Shape) -> np.ndarray | QuantisedMatrix:
        """In its stored type. It is a read-only view of the file, unless its rows had to be reordered."""
        raise NotImplementedError

    def tie_embeddings(self, shape: Shape) -> bool:
        """For a model whose settings tie its output head to its embedding. False if the files hold two that differ."""
        return True

    def refuse_unread(self) -> None:
        """As `refuse_left_overs`, for files that must hold nothing besides the model, such as a vision tower."""
        self.refuse_left_overs()

    def matrix_shape(self, name: str) -> tuple[int, int]:
        """For the rare model whose settings cannot be trusted with a size."""
        raise NotImplementedError


class Checkpoint(Protocol):
    """A model's files, here or on the Hub. Only `tensors` downloads weights."""

    config: Config

    def tokenizer(self, needs_bos: bool) -> Tokenizer | None:
        """With `needs_bos`, every text starts with the BOS whatever the files say."""

    def stop_ids(self, tokenizer: Tokenizer | None) -> frozenset[int]: ...

    def generation(self) -> dict[str, Any]:
        """How its publisher would have it sample, under the keys of generation_config.json."""

    def listing(self) -> Listing: ...

    def tensors(self) -> Tensors: ...
