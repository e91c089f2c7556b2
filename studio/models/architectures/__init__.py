"""How llama.cpp and Ollama run each family: one `Architecture` record, which both writes a GGUF file and reads it.

`record.py` says what the fields mean. The other files hold the records, by maker.
"""
