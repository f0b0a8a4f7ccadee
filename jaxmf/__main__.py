from jaxmf.cli import main

main()
