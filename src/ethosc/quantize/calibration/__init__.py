"""What the calibration data says: which samples to use for what, and the range of each tensor."""
