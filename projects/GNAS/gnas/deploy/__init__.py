"""Using a trained model: from Python, on files, and as ONNX."""
