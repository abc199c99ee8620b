"""What a script would do, read from its syntax tree. Nothing here imports or runs it."""
