from peakbox.cli import main

main()
