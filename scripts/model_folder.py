"""Prints a model's folder, after downloading the model if need be."""

import sys

from reasoning_core._hub import resolve

print(resolve(sys.argv[1]))
