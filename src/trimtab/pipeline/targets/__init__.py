"""The output formats. Each is a `Target`: a table of types, and a writer."""
