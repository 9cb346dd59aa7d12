"""Decisions: typed questions, their rows, and the pointer head that scores the options. They follow Kev."""
