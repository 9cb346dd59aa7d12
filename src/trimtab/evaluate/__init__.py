"""The gate: compares two predictors, applies limits and renders the report."""
