.PHONY: lint-fuzz
