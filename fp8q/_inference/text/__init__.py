"""From a text file, or from what the model writes itself, to windows of tokens."""
