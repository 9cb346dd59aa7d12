"""The HTTP server: a thin layer that turns bodies into `GenerationRequest`s, and the engine's answers into JSON."""
