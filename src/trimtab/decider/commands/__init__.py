"""`trimtab decide` and `trimtab device`, and what `export`, `gate` and `serve` do with a decider."""
