from benchmarks.gpu_check.run import main

main()
