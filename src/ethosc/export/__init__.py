"""Writers for the output files. Each file is built only when it is requested."""
