"""Samples, images and labels, in the forms that people have them."""
