from . import main

main(prog_name="torchrec-io")
