from benchmarks.survey.command import main

main()
