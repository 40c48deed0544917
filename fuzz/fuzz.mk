FUZZ ?= $(basename $(notdir $(wildcard fuzz/targets/*.rs)))
FUZZ_SECONDS ?= 120
# The parsers are safe Rust, so a sanitizer would only slow them. Overflow checks are on.
FUZZ_BUILD := --sanitizer none --debug-assertions --codegen-units 16

.PHONY: fuzz lint-fuzz

fuzz: fuzz/Cargo.lock
	@cargo +nightly fuzz --version > /dev/null || \
		{ echo "run: rustup toolchain install nightly && cargo install cargo-fuzz" >&2; exit 1; }
	@scripts/install-packages g++
	@failed=; for name in $(FUZZ); do \
		mkdir -p fuzz/corpus/$$name; \
		TMPDIR=/dev/shm cargo +nightly fuzz run $(FUZZ_BUILD) $$name fuzz/corpus/$$name fuzz/seeds/$$name -- \
			-max_total_time=$(FUZZ_SECONDS) -timeout=20 -dict=fuzz/words.dict -verbosity=0 -print_final_stats=1 \
			|| failed="$$failed $$name"; \
	done; test -z "$$failed" || { echo "Failed:$$failed" >&2; exit 1; }

lint-fuzz: fuzz/Cargo.lock
	cargo fmt --manifest-path fuzz/Cargo.toml --check
	cargo clippy --manifest-path fuzz/Cargo.toml --target-dir target --no-default-features -- -D warnings

# The targets get the product's own versions of its libraries.
fuzz/Cargo.lock: Cargo.lock
	cp $< $@
