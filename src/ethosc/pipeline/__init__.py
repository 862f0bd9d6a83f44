"""Compiles an imported model for the Python API, the command line and the drop-in partitioner."""
