"""A verification as one self-contained HTML page."""
