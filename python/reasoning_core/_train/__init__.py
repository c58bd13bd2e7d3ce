"""Trains EAGLE-3 heads, which needs torch, and value heads, which does not."""
