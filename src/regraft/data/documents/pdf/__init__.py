"""Reads a PDF into blocks, with no model. Needs the `documents` extra."""
