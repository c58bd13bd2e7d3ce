"""Trains EAGLE-3 heads. Everything here but `prompts` needs torch."""
