"""GGUF files of a model, made and served by llama.cpp's own programs."""
