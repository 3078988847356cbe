from tlcrack.cli import main

main()
