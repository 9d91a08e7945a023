"""A feed-forward network in an ONNX file."""
