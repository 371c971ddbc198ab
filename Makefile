.PHONY: demo test check benchmark-tools gpu

demo test check benchmark-tools gpu:
	python3 tasks.py $@
