.PHONY: soak
