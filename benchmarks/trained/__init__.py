"""Trained models on real inputs, each judged by its own task on data that calibration lacks."""
