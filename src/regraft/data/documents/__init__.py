"""Reads documents of any format into blocks: headings, paragraphs, list items, tables and code."""
