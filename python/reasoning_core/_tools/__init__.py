"""Tool calls in each family's own format: how they are offered, enforced, read and written back.

The core separates the thinking from the answer. This package works on the answer's "markup", which
is its text together with the special tokens that calls are often made of.
"""
