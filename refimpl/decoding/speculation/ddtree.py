"""DDTree: spending a budget of nodes on the likeliest continuations, rather than on one chain."""

import heapq

import numpy as np

from refimpl.decoding.speculation.token_tree import TokenTree

CANDIDATES = 8  # tokens considered at each depth


def build_tree(root: int, probabilities: np.ndarray, budget: int, chain_first: bool = True) -> TokenTree:
    """The root and at most `budget` guesses, from a proposer's probabilities at each depth [depths, V].

    A node weighs the product of the probabilities along its path, and the heaviest are taken first.
    With `chain_first` the single likeliest chain is taken before all else, so a tree never does worse than it.
    """
    depths = len(probabilities)
    branches = min(CANDIDATES if budget > depths else 1, probabilities.shape[1])
    best = np.argpartition(-probabilities, branches - 1, axis=1)[:, :branches]
    candidates = [sorted(row, key=lambda token: (-p[token], token)) for row, p in zip(best, probabilities, strict=True)]

    tree, weights = TokenTree([root], [-1]), [1.0]
    waiting: list[tuple[bool, float, int, int, int]] = []

    def offer(parent: int, depth: int, rank: int, on_chain: bool = False) -> None:
        if depth < depths and rank < branches:
            weight = weights[parent] * float(probabilities[depth, candidates[depth][rank]])
            heapq.heappush(waiting, (not on_chain, -weight, parent, depth, rank))

    offer(parent=0, depth=0, rank=0, on_chain=chain_first)
    while waiting and len(tree.tokens) <= budget:
        off_chain, negated_weight, parent, depth, rank = heapq.heappop(waiting)
        tree.tokens.append(int(candidates[depth][rank]))
        tree.parents.append(parent)
        weights.append(-negated_weight)
        offer(parent, depth, rank + 1)  # its next sibling
        offer(len(tree.tokens) - 1, depth + 1, 0, on_chain=not off_chain)  # its first child
    return tree
