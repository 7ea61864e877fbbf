"""What the commands of `cli.py` do, and how their results reach the user."""
