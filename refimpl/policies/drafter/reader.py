"""A drafter's own reading of a text, kept up to date as the text grows or is cut back."""

from refimpl.checkpoints.tokenizer import shared_length
from refimpl.models.model import Model
from refimpl.paging.settings import Settings
from refimpl.sequence import START, Sequence
from refimpl.support.errors import KVFlashError
from refimpl.support.tensor_file import Tensors

QUERIES = 8  # how many of the text's last tokens say what it is looking for


class Reader:
    """The drafter's own sequence. It is never reselected, so its pool is `lru`.

    It always resumes at the start of a batch. Its batches are then the same however the text arrived,
    and so are its keys, bit for bit. The price is that the unfinished batch is read again each time.
    """

    def __init__(self, model: Model, settings: Settings) -> None:
        self.sequence = Sequence(model, settings)
        self._marks = [START]  # rings and recurrent state can go back only to a mark

    def read(self, ids: list[int]) -> None:
        """Rewind or feed until the sequence holds these ids, and the queries of the last few."""
        sequence, batch = self.sequence, self.sequence.settings.batch_positions
        if len(ids) > sequence.settings.max_ctx:
            raise KVFlashError(
                f"the drafter {sequence.model.name} reads at most {sequence.settings.max_ctx:,} tokens, and this text "
                f"is {len(ids):,} of them; use a drafter with a longer context, or shorten the text"
            )
        sequence.check_room(len(ids))
        settled = max(len(ids) - QUERIES, 0)  # a tokenizer may yet change its mind about the last few
        self._go_back(min(settled, shared_length(sequence.tokens, ids)))

        wanted = {count * batch for count in thinning_back_from(settled // batch)}
        for length in sequence.feed(ids[len(sequence.tokens) :]):
            if length in wanted:
                self._marks = [START, *(mark for mark in self._marks[1:] if mark.length in wanted), sequence.mark()]

    def reset(self) -> None:
        self._marks = [START]
        self.sequence.reset()

    def state(self) -> Tensors:
        """The state at the latest mark. What follows that would be read again anyway."""
        self._go_back(len(self.sequence.tokens))
        return self.sequence.state()

    def restore(self, state: Tensors) -> None:
        self.sequence.restore(state)
        self._marks = [START, self.sequence.mark()]

    def _go_back(self, length: int) -> None:
        """Rewind to the latest mark at or before `length`."""
        self._marks = [mark for mark in self._marks if mark.length <= length]
        self.sequence.rewind(self._marks[-1])


def thinning_back_from(last: int) -> set[int]:
    """Where to keep marks: the last two multiples of each power of two, as in 21 -> 21, 20, 18, 16, 8, 0.

    With marks there, few are kept, and a rewind rereads at most about three times what it takes back.
    """
    steps = [1 << power for power in range(last.bit_length())]
    return {(last // step - back) * step for step in steps for back in (0, 1)}
