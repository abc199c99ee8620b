"""The built-in trainer's options. The user's machine checks them too, so importing this folder imports no torch."""
