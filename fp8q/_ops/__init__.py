"""`fp8q.ops`: the public functions check their arguments, then call custom ops that both back ends implement."""
