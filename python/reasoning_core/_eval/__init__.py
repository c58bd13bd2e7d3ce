"""Reads problems with known answers, and measures strategies on them."""
