"""Running a LiteRT bundle: the host, the rows that a phone is given, and the results that it gives back."""
