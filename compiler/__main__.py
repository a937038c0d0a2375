from icosa.cli import main

main()
