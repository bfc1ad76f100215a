"""Behind `ops` and `compat`: functions that check their arguments, then call custom ops with two back ends."""
