from fp8q._cli.main import run

run()
