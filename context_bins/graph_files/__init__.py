"""ONNX files and their encodings, and the edits that are made to them at load time."""
