from canter.cli import app

app(prog_name="canter")
