"""Reward models: a family's layers in an engine of their own, under a head that gives scores."""
