from stepdiv.toolkit.cli.app import main

main()
