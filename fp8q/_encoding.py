"""The encoding of a text file that a person saved."""

# chardet often takes Windows-1252 text with few accents for one of its Latin relatives, and Shift-JIS with much
# English for Thai.
_LOOKALIKES = ("cp1250", "cp1254", "cp1257", "cp1258", "tis-620", "cp874")


def detect_encoding(sample: bytes) -> str | None:
    """None if it is not text. What starts as ASCII may go on as UTF-8, so it counts as that."""
    import chardet  # here, since it is slow to import

    era = chardet.EncodingEra.MODERN_WEB
    found = chardet.detect(sample, max_bytes=max(1, len(sample)), encoding_era=era, exclude_encodings=_LOOKALIKES)
    return "utf-8" if found["encoding"] == "ascii" else found["encoding"]
