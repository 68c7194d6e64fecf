from gradsight._cli import main

main(prog_name="gradsight")
