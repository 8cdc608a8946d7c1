"""Decides which files may be deleted, checks that nothing would be lost, and deletes them."""
