"""The ONNX format: tracing a model, int8, and running the result in ONNX Runtime."""
