"""Trains EAGLE-3 heads, with torch, and value heads, without."""
