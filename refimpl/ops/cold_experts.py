"""For a mixture that does not fit its GPU: counting which experts are used, and fetching those that a batch chose."""

import numpy as np


def count_uses(chosen: np.ndarray, uses: np.ndarray) -> None:
    """Add one to `uses`, int64 [X], for each entry of chosen [T, K]."""
    np.add.at(uses, chosen, 1)


def fetch_experts(
    chosen: np.ndarray, homes: np.ndarray, hot: np.ndarray, cold: np.ndarray, parts: tuple[np.ndarray, ...]
) -> None:
    """Copy each expert in chosen [T, K] to its own row of the parts, each uint8 [X, bytes]. Other rows are left alone.

    An expert is a row of bytes in `hot` or in `cold`, as long as the parts' rows together. homes [X] says which row,
    counting the hot ones first.
    """
    for expert in np.unique(chosen):
        row = hot[homes[expert]] if homes[expert] < len(hot) else cold[homes[expert] - len(hot)]
        for part in parts:
            part[expert], row = row[: part.shape[1]], row[part.shape[1] :]
