"""The Modelfile. Ollama cannot run Jinja, so the chat template is tried out and restated in Go's language."""
