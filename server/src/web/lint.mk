.PHONY: lint-web
