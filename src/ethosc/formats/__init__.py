"""The file formats: .pte, .tflite, the NPU's payload, and NumPy arrays."""
