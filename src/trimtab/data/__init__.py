"""Users' files to token rows, and the split into rows to fit on, to choose on and to gate on."""
