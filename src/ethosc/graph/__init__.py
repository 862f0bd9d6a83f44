"""The float graph: calls, stated quantization, op traits, the signature, and passes over them."""
