"""Expert offloading, for an MoE model that does not fit its GPU: counting experts' uses, and fetching the chosen."""

import numpy as np


def count_uses(chosen: np.ndarray, uses: np.ndarray) -> None:
    """Add one to `uses`, int64 [X], for each entry of chosen [T, K]."""
    np.add.at(uses, chosen, 1)


def fetch_experts(
    chosen: np.ndarray, homes: np.ndarray, hot: np.ndarray, cold: np.ndarray, parts: tuple[np.ndarray, ...]
) -> None:
    """Copy the experts in chosen [T, K] into the workspace `parts`, each uint8 [X, bytes]. Other rows are left alone.

    An expert is one row of bytes, in `hot` (on the device) or `cold` (on the host), and is split across the parts.
    homes [X] is each expert's row, with the hot rows numbered first.
    """
    for expert in np.unique(chosen):
        row = hot[homes[expert]] if homes[expert] < len(hot) else cold[homes[expert] - len(hot)]
        for part in parts:
            part[expert], row = row[: part.shape[1]], row[part.shape[1] :]
