"""TOPLOC proofs, receipts, and the judging of an answer by its receipt. The names in `__all__` are public."""

from trimtab.proofs.toploc import ProofCheck, build_proof, check_proof

__all__ = ["ProofCheck", "build_proof", "check_proof"]
