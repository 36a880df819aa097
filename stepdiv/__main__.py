from stepdiv.cli.app import main

main()
