"""From ONNX graphs to context binaries, with Qualcomm's compiler or on AI Hub."""
