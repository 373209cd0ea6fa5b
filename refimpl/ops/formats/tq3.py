"""tq3_0, the original engine's 3-bit KV format. Its values are the original's, in a layout of our own.

Each group of 128 elements is scaled to length 1 and rotated, which leaves it close to normally distributed, whatever it
held. So one codebook suits every group: the 8 centroids of the Lloyd-Max quantiser. Decoding leaves it rotated.

A row's codes lie in two planes of little-endian 32-bit words: all their low two bits, then all their high bits.
Element `d` is in nibble `d % 8` of its word in each, so that a kernel can unpack 8 codes with a shift and a mask:

    low plane     word d // 16, from bit 2 * (d // 8 % 2) of the nibble
    high plane    word d // 32, at bit d // 8 % 4 of the nibble
"""

import numpy as np

GROUP = 128  # elements that are rotated together, and share a scale
ROUNDS = 7  # of the Hadamard transform: log2(GROUP)
COPIES = 4  # of each scale: there is one for every 32 elements, as in the original and the other formats
CENTROIDS = np.array([-0.190685, -0.117832, -0.065717, -0.021460, 0.021460, 0.065717, 0.117832, 0.190685], np.float32)
THRESHOLDS = np.array([-0.154259, -0.091775, -0.043589, 0, 0.043589, 0.091775, 0.154259], np.float32)
SHORTEST = np.float32(1e-10)  # a group no longer than this counts as zeros


def _signs(digits: str) -> np.ndarray:
    """128 bits in hex, with 1 for minus -> float32 [128]."""
    return 1 - 2 * np.unpackbits(np.frombuffer(bytes.fromhex(digits), np.uint8)).astype(np.float32)


# The rotation's signs, before and after its Hadamard transform. They were drawn once, for all layers and heads.
SIGNS = _signs("9ac05627929a1f42dddc6325950a4f92"), _signs("097735683bf146fc5eaca5ed46a6a57d")


def randomised_hadamard(x: np.ndarray, inverse: bool = False) -> np.ndarray:
    """The Hadamard transform of each group, between the two patterns of signs. [..., D] -> [..., D].

    Without the signs, a constant group would end up in one element. The transform runs as butterflies (rounds of
    sums and differences), not as a matrix product, to give the same bits on every device.
    """
    before, after = SIGNS[::-1] if inverse else SIGNS
    groups = x.reshape(-1, GROUP) * before
    for _ in range(ROUNDS):  # this ordering puts the next round's pairs side by side
        even, odd = groups[:, 0::2], groups[:, 1::2]
        groups = np.concatenate([even + odd, even - odd], axis=1)
    return (groups * np.float32(GROUP**-0.5) * after).reshape(x.shape)


def quantise(x: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """float32 [..., D] -> uint8 codes [..., 3 * D / 8], float16 scales [..., D / 32]."""
    groups = x.reshape(*x.shape[:-1], x.shape[-1] // GROUP, GROUP)
    lengths = _lengths(groups)
    units = groups * np.divide(1, lengths, out=np.zeros_like(lengths), where=lengths > SHORTEST)[..., None]
    codes = (randomised_hadamard(units)[..., None] >= THRESHOLDS).sum(axis=-1, dtype=np.uint8)
    scales = lengths / _lengths(CENTROIDS[codes])  # so that the group keeps its length
    codes = codes.reshape(x.shape)
    planes = np.concatenate([_pack(codes & 3, bits=2), _pack(codes >> 2, bits=1)], axis=-1)
    return planes, scales.astype(np.float16).repeat(COPIES, axis=-1)


def levels(codes: np.ndarray) -> np.ndarray:
    """uint8 [..., 3 * D / 8] -> each element's centroid, float32 [..., D]."""
    low, high = np.split(codes, [codes.shape[-1] * 2 // 3], axis=-1)
    return CENTROIDS.take(_unpack(low, bits=2) | _unpack(high, bits=1) << 2)


def _lengths(groups: np.ndarray) -> np.ndarray:
    """Each group's L2 norm: [..., 128] -> [...]. `cumsum` adds in order, as the kernel does, and `sum` would not."""
    return np.sqrt(np.cumsum(groups * groups, axis=-1)[..., -1])


def _pack(fields: np.ndarray, bits: int) -> np.ndarray:
    """Pack uint8 [..., D], of `bits` bits each, into a bit plane: uint8 [..., D * bits / 8]."""
    *rows, size = fields.shape
    eights = fields.reshape(*rows, size * bits // 32, 4 // bits, 8)
    nibbles = np.bitwise_or.reduce(eights << np.arange(0, 4, bits, dtype=np.uint8)[:, None], axis=-2)
    return (nibbles[..., 0::2] | nibbles[..., 1::2] << 4).reshape(*rows, size * bits // 8)


def _unpack(plane: np.ndarray, bits: int) -> np.ndarray:
    """The reverse of `_pack`. A word's 8 nibbles, each in a byte, are shifted together as one uint64."""
    nibbles = np.stack([plane & 15, plane >> 4], axis=-1).reshape(*plane.shape[:-1], 2 * plane.shape[-1])
    eights = np.stack([nibbles.view(np.uint64) >> shift for shift in range(0, 4, bits)], axis=-1)
    return eights.view(np.uint8).reshape(*plane.shape[:-1], plane.shape[-1] * 8 // bits) & (1 << bits) - 1
