from pytile.cli import app

app(prog_name="pytile")
