"""TOPLOC (Ong et al., 2025, arXiv:2501.16007): a polynomial through the largest values of some hidden states.

For each of the k positions of largest magnitude, x is the position modulo m and y is the value's bfloat16 pattern.
m is the largest modulus that keeps the xs apart. A proof is m and then the k coefficients, constant first, over
GF(65497), each as a big-endian uint16.
"""

import base64
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from trimtab.errors import InputError

Bits = NDArray[np.uint16]

PRIME = 65497
TOPK = 128
NO_MATCH = float(1 << 64)  # the library's mantissa error when no exponent matches


@dataclass(frozen=True)
class ProofCheck:
    exp_mismatches: int
    mant_err_mean: float  # over the values whose exponents match
    mant_err_median: float  # the upper one


def build_proof(bits: Bits, topk: int = TOPK) -> bytes:
    """Return the proof of bfloat16 bit patterns, in any shape. Of equal magnitudes, the earliest are taken."""
    positions, values = _largest(bits, topk)
    modulus = next((m for m in range(PRIME, topk - 1, -1) if len(set((positions % m).tolist())) == topk), 0)
    if not modulus:
        raise InputError(f"No modulus keeps {topk:,} positions apart; lower topk.")
    return np.append(modulus, _interpolate(positions % modulus, values % PRIME)).astype(">u2").tobytes()


def check_proof(bits: Bits, proof: bytes) -> ProofCheck:
    """Return how far the proof is from the largest of these values. As in the library, signs are not compared."""
    words = np.frombuffer(proof, ">u2", len(proof) // 2).astype(np.int64)
    if len(proof) % 2 or len(words) < 2 or not 0 < words[0] <= PRIME or words[1:].max() >= PRIME:
        raise InputError("The proof is null or malformed; pass the bytes that `build_proof` gave.")
    positions, ours = _largest(bits, len(words) - 1)
    xs = positions % words[0]
    theirs = np.zeros_like(ours)
    for coefficient in words[:0:-1].tolist():
        theirs = (theirs * xs + coefficient) % PRIME
    errors = np.sort(np.abs((theirs & 0x7F) - (ours & 0x7F))[(theirs ^ ours) & 0x7F80 == 0])
    if not len(errors):
        return ProofCheck(len(ours), NO_MATCH, NO_MATCH)
    return ProofCheck(len(ours) - len(errors), float(errors.mean()), float(errors[len(errors) // 2]))


def encode_proof(bits: Bits, topk: int = TOPK) -> str:
    """Return a proof as base64. States with fewer than `topk` values give them all."""
    return base64.b64encode(build_proof(bits, min(topk, bits.size))).decode()


def check_encoded(bits: Bits, text: str, topk: int = TOPK) -> ProofCheck | None:
    """Check a base64 proof. Return None if it is malformed, or of another size than the verifier chose."""
    try:
        proof = base64.b64decode(text, validate=True)
        return check_proof(bits, proof) if len(proof) == 2 + 2 * min(topk, bits.size) else None
    except (ValueError, InputError):
        return None


def to_bits(states: NDArray[np.float32]) -> Bits:
    """Return the bit patterns of the nearest bfloat16 values, with ties to even."""
    words = np.ascontiguousarray(states, np.float32).view(np.uint32)
    return ((words + 0x7FFF + (words >> 16 & 1)) >> 16).astype(np.uint16)


def _largest(bits: Bits, count: int) -> tuple[NDArray[np.int64], NDArray[np.int64]]:
    if not isinstance(bits, np.ndarray) or bits.dtype != np.uint16:
        raise InputError("bits is not a uint16 array; pass bfloat16 states viewed as one.")
    if not 0 < count <= bits.size:
        raise InputError(f"A proof of {count:,} values does not fit {bits.size:,}; use a topk from 1 to that.")
    magnitudes = (bits.ravel() & 0x7FFF).astype(np.int32)  # which NumPy partitions fastest
    positions = np.flatnonzero(magnitudes >= np.partition(magnitudes, -count)[-count])
    positions = positions[np.argsort(-magnitudes[positions], kind="stable")[:count]]
    return positions.astype(np.int64), bits.ravel()[positions].astype(np.int64)


def _interpolate(xs: NDArray[np.int64], ys: NDArray[np.int64]) -> NDArray[np.int64]:
    """Interpolate in Newton's form: each point adds a multiple of the product that is zero at all before it."""
    coefficients = np.zeros_like(xs)
    product = np.zeros(len(xs) + 1, np.int64)
    product_at = np.ones_like(xs)
    product[1] = 1  # after a zero, so that a slice multiplies by x
    for point, x in enumerate(xs.tolist()):
        weight = int(ys[point]) * pow(int(product_at[point]), -1, PRIME) % PRIME
        coefficients += weight * product[1:]
        ys = ys - weight * product_at
        product[1:] = (product[:-1] - x * product[1:]) % PRIME
        product_at = product_at * (xs - x) % PRIME
    return coefficients % PRIME
