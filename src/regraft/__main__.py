from regraft.cli import run

run()
