"""Tokenizers, the chat encoder that they share, and the parsing of tool calls."""
