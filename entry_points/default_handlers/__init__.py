"""What the default handlers do. This folder goes into a model archive, so it imports nothing else of ours.

torch is imported only when a model is loaded. The built-in trainer takes its tokens, windows and entities from here, so
that what it scores is what is served.
"""
