from rankmesh.cli import main

main(prog_name="rankmesh")
