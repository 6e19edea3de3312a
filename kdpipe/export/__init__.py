"""ONNX files: writing, checking, quantising and bundling them."""
