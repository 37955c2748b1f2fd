"""What GenieX, llama.cpp and ExecuTorch's runner save of a run."""
