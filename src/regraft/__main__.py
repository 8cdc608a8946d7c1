from regraft.cli import entry_point

entry_point()
