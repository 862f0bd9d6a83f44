"""The files that ship. Each is made only when it is asked for."""
