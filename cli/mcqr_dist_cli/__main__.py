from mcqr_dist_cli.main import main

main(prog_name="mcqr-dist")
