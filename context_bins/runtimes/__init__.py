"""The files of other runtimes, as they are stored: QNN's binaries, ExecuTorch's programs and llama.cpp's GGUF."""
