"""The HTTP server: requests to orders, a scheduler that decodes them together, and answers to JSON."""
