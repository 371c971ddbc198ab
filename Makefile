.PHONY: demo test check benchmark-tools

demo test check benchmark-tools:
	python3 tasks.py $@
