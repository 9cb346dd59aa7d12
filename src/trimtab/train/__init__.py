"""A decider in stock transformers, loaded whole: running it, training it, and reading Kev's layout."""
