from qnn_cli import main

main()
