"""Runs a chat model in this process or through a server, and chooses its device and dtype."""
