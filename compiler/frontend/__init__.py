"""Import: from a file, a folder or a torch module, through ONNX, to float IR."""
