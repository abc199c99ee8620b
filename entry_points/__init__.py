"""What runs in the training container, on Python 3.8 or later.

Outside ``data/``, ``default_handlers/`` and ``hf/``, modules import only the standard library, and each other by
relative name: the launchers load this folder under a private name from wherever it was put.
"""
