"""The gate: compares a candidate with its original, applies the user's limits and renders the report."""
