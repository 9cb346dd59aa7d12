"""What Ollama needs beside a GGUF: a Modelfile, with the chat template in a form that version 0.24 runs."""
