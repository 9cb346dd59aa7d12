"""Users' files to records and token rows, and their split into train, validation and test."""
