"""The stage that writes a model as GGUF files, with llama.cpp's own converter and quantiser."""
