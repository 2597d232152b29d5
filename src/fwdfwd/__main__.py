from fwdfwd.cli import main

main()
