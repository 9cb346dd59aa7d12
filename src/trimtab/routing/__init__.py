"""Routes: a small model answers, and sends on to a large one the prompts of which it is unsure."""
