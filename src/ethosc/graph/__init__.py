"""The float graph: its calls, quantization parameters, op traits, signature and passes."""
