"""Runs a chat model, here or behind a server, and decides where and in what dtype."""
