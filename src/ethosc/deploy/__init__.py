"""From a compiled file to firmware, and talking to that firmware over a serial line."""
