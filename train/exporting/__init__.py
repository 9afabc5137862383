"""GGUF files, made by llama.cpp's own converter and quantiser. See docs/serving.md."""
