"""Parses flags, calls one public function and prints its result."""
